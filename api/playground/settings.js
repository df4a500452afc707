// The settings panel, read as request fields.

import { byId } from "./dom.js";

export const apiKey = () => byId("api-key").value.trim();

/** An empty field is sent as null, which leaves the choice to the server. */
export function readSettings() {
  return {
    temperature: readNumber("temperature"),
    seed: readNumber("seed"),
    max_tokens: readNumber("max-tokens"),
    response_format: readResponseFormat(),
  };
}

export function focusSetting(id) {
  byId("panel").open = true;
  byId(id).focus();
}

function readNumber(id) {
  const field = byId(id);
  if (!field.validity.valid) throw badSetting(id, field.validationMessage);
  return field.value === "" ? null : field.valueAsNumber;
}

function readResponseFormat() {
  const text = byId("schema").value.trim();
  if (!text) return null;
  try {
    return { type: "json_schema", json_schema: { name: "answer", schema: JSON.parse(text) } };
  } catch (error) {
    throw badSetting("schema", `This is not valid JSON. ${error.message}`);
  }
}

function badSetting(id, reason) {
  focusSetting(id);
  return new Error(`${byId(id).labels[0].firstChild.textContent.trim()}: ${reason}`);
}
