// A picture, video or PDF as plain data: read from a file, and written as a content part.
// An attachment is {id, kind, name, url}, where `url` is a data URL. A PDF may have `pages`.

const MIB = 2 ** 20;
// Base64 makes this 128 MiB, which is the server's default limit for a whole request.
const MAX_FILE_BYTES = 96 * MIB;
const PDF_TYPE = "application/pdf";
// Browsers give some of these no type or an odd one, so the extension is trusted first.
const TYPES_BY_EXTENSION = new Map([
  ["mp4", "video/mp4"],
  ["m4v", "video/mp4"],
  ["mov", "video/quicktime"],
  ["webm", "video/webm"],
  ["mkv", "video/x-matroska"],
  ["pdf", PDF_TYPE],
]);

/** Throws an error for the user if the file cannot be attached. */
export async function readAttachment(file) {
  const { name, size } = file;
  const type = TYPES_BY_EXTENSION.get(name.match(/\.(\w+)$/)?.[1].toLowerCase()) ?? file.type;
  const kind = kindOf(type);
  if (!kind) throw new Error(`${name} is not a picture, a video (MP4, MOV, WebM, MKV) or a PDF.`);
  if (size >= MAX_FILE_BYTES) {
    const limit = sizeText(MAX_FILE_BYTES);
    throw new Error(`${name} is too large: it has ${sizeText(size)}, and must be under ${limit}.`);
  }
  const url = await readDataUrl(new Blob([file], { type }), name);
  if (size === 0) throw new Error(`${name} is empty.`);
  // crypto.randomUUID is missing from pages served over plain HTTP.
  return { id: crypto.getRandomValues(new Uint32Array(4)).join("-"), kind, name, url };
}

export function asContentPart(attachment) {
  const { kind, name, url } = attachment;
  if (kind === "picture") return { type: "image_url", image_url: { url } };
  if (kind === "video") return { type: "video_url", video_url: { url } };
  const pages = pageRange(attachment) || undefined;
  return { type: "file", file: { filename: name, file_data: url, pages } };
}

/** Such as "1-3,7" for "1 – 3, 7". It is empty for all pages. The server judges the rest. */
export function pageRange({ pages = "" }) {
  return pages.trim().replaceAll("–", "-").replace(/\s*([,-])\s*/g, "$1");
}

/** The file of a video or a PDF. Its type is never one that a browser shows as a web page. */
export function asBlob({ kind, url }) {
  const text = atob(url.slice(url.indexOf(",") + 1));
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  const videoType = url.match(/^data:(video\/[\w-]+);/)?.[1] ?? "video/mp4";
  return new Blob([bytes], { type: kind === "pdf" ? PDF_TYPE : videoType });
}

export function sizeText(bytes) {
  if (bytes < MIB) return `${Math.ceil(bytes / 1024)} KiB`;
  return `${Number((bytes / MIB).toFixed(1))} MiB`;
}

function kindOf(type) {
  if (type === PDF_TYPE) return "pdf";
  if ([...TYPES_BY_EXTENSION.values()].includes(type)) return "video";
  // The server judges a file of unknown type: some systems have no type for HEIC or AVIF.
  return !type || type.startsWith("image/") ? "picture" : null;
}

function readDataUrl(blob, name) {
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    reader.onload = () => resolve(reader.result);
    reader.onerror = () => reject(new Error(`${name} cannot be read.`));
    reader.readAsDataURL(blob);
  });
}
