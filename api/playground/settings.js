// The settings panel, read as request fields.

import { byId } from "./dom.js";

const FIELD_IDS = {
  temperature: "temperature",
  seed: "seed",
  max_tokens: "max-tokens",
  response_format: "schema",
};
const CHECKBOX_IDS = ["mark-drafts", "keep-key"];

export const apiKey = () => byId("api-key").value.trim();

/** The field behind the `param` of a server's error, if there is one. */
export function fieldOf(param) {
  const name = param?.match(/^\w+/)?.[0];
  return Object.hasOwn(FIELD_IDS, name) ? byId(FIELD_IDS[name]) : null;
}

/** An empty field is sent as null, which leaves the choice to the server. */
export function readSettings() {
  return {
    temperature: readNumber("temperature"),
    seed: readNumber("seed"),
    max_tokens: readNumber("max_tokens"),
    response_format: readResponseFormat(),
  };
}

/** As typed, valid or not. Browsers write a tab's storage to disk, so the key needs consent. */
export function settingsSnapshot() {
  const ids = [...Object.values(FIELD_IDS), ...(byId("keep-key").checked ? ["api-key"] : [])];
  return Object.fromEntries([
    ...ids.map((id) => [id, byId(id).value]),
    ...CHECKBOX_IDS.map((id) => [id, byId(id).checked]),
  ]);
}

export function restoreSettings(snapshot) {
  for (const [id, value] of Object.entries(snapshot)) {
    byId(id)[CHECKBOX_IDS.includes(id) ? "checked" : "value"] = value;
  }
}

export class SettingError extends Error {
  constructor(field, reason) {
    super(`${field.labels[0].firstChild.textContent.trim()}: ${reason}`);
    this.field = field;
  }
}

function readNumber(name) {
  const field = fieldOf(name);
  if (!field.validity.valid) throw new SettingError(field, field.validationMessage);
  return field.value === "" ? null : field.valueAsNumber;
}

function readResponseFormat() {
  const field = byId("schema");
  if (!field.value.trim()) return null;
  try {
    const schema = JSON.parse(field.value.trim());
    return { type: "json_schema", json_schema: { name: "answer", schema } };
  } catch (error) {
    throw new SettingError(field, `This is not valid JSON. ${error.message}`);
  }
}
