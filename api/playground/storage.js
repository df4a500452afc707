// Keeps a tab's chat across reloads. The text is in sessionStorage, which can still be written
// while the page closes. The attached files would not fit there, so they are in IndexedDB.

import { byId } from "./dom.js";

const VERSION = 2; // of the text
const DATABASE_VERSION = 1;
const KEY = `mmserve-playground ${location.pathname}`; // a proxy may put several on one origin
const DELAY_MS = 250;
// A closing tab cannot be told from a reloading one, so its files are deleted by a later visit.
const FILE_LIFE_MS = 7 * 24 * 60 * 60 * 1000;
const STORE_IS_FULL = "The browser has no room for it.";
const LEFT_ALONE = "It is left as it is, and nothing else is saved until you press New chat.";

export class ChatStorage {
  #snapshot;
  #timer = null;
  #written = null;
  #storedIds = new Set();
  #unsaved = new Map(); // for each file that the browser would not store, its id and a warning
  #database = null;
  #warnings = {};
  #isLoaded = false;
  #holdsUnreadableChat = false; // which a later release, or a reload, may still read

  /** `snapshot` gives the chat as plain data, with each attachment's file in its `url`. */
  constructor(snapshot) {
    this.#snapshot = snapshot;
    addEventListener("pagehide", () => this.save());
    addEventListener("pageshow", ({ persisted }) => {
      // Back has revived this page, and the tab may have gone on with the chat in a later one.
      if (!persisted || !this.#written || sessionStorage.getItem(KEY) === this.#written) return;
      this.#isLoaded = false;
      location.reload();
    });
  }

  /** Hands any saved chat to `restore`. Nothing is saved until then. */
  async load(restore) {
    let text = null;
    try {
      text = sessionStorage.getItem(KEY);
      const chat = migrate(JSON.parse(text));
      if (chat && chat.version !== VERSION) {
        throw new Error(`It has version ${chat.version}, and this page reads up to ${VERSION}.`);
      }
      if (chat) {
        await this.#loadFiles(chat);
        restore(chat);
      }
    } catch (error) {
      this.#holdsUnreadableChat = text !== null;
      const unreadable = `The saved chat cannot be restored. ${error.message} ${LEFT_ALONE}`;
      this.#warn("text", text === null ? notSaved(error) : unreadable);
    }
    this.#isLoaded = true;
    if (this.#holdsUnreadableChat) return;
    this.#transact(deleteExpired).catch(() => {}); // the next visit tries again
  }

  saveSoon() {
    this.#timer ??= setTimeout(() => this.save(), DELAY_MS);
  }

  save() {
    clearTimeout(this.#timer);
    this.#timer = null;
    if (!this.#isLoaded || this.#holdsUnreadableChat) return;
    const chat = { version: VERSION, ...this.#snapshot() };
    try {
      const text = JSON.stringify(chat, (key, value) => (key === "url" ? undefined : value));
      sessionStorage.setItem(KEY, text);
      this.#written = text;
      this.#warn("text", "");
      this.#saveFiles(attachmentsOf(chat)); // only now, as the text before may need other ones
    } catch (error) {
      this.#warn("text", notSaved(error));
    }
  }

  /** The one way to write over a chat that could not be read. */
  startAfresh() {
    this.#holdsUnreadableChat = false;
    this.dismissLoadWarning();
    this.save();
  }

  dismissLoadWarning() {
    this.#warn("load", "");
  }

  #saveFiles(attachments) {
    const before = this.#storedIds;
    this.#storedIds = new Set(attachments.map(({ id }) => id));
    for (const id of before) if (!this.#storedIds.has(id)) this.#deleteFile(id);
    for (const attachment of attachments) if (!before.has(attachment.id)) this.#putFile(attachment);
  }

  /** Each file has its own transaction, so that a video that does not fit undoes no other write. */
  async #putFile({ id, name, url }) {
    try {
      await this.#transact((urls, lastUses) => {
        urls.put(url, id);
        lastUses.put(Date.now(), id);
      });
    } catch (error) {
      if (!this.#storedIds.has(id)) return;
      const reason = error.name === "QuotaExceededError" ? STORE_IS_FULL : error.message;
      this.#unsaved.set(id, `${name} cannot be saved, so a reload loses it. ${reason}`);
      this.#warnOfUnsavedFiles();
    }
  }

  #deleteFile(id) {
    this.#unsaved.delete(id);
    this.#warnOfUnsavedFiles();
    // If this fails, the file expires.
    this.#transact((...stores) => stores.forEach((store) => store.delete(id))).catch(() => {});
  }

  #warnOfUnsavedFiles() {
    this.#warn("files", [...this.#unsaved.values()].join("\n"));
  }

  async #loadFiles(chat) {
    const attachments = attachmentsOf(chat);
    if (attachments.length === 0) return;
    // Reading and writing are apart, so that a full store still gives its files back.
    await this.#transact((urls) => {
      for (const attachment of attachments) {
        urls.get(attachment.id).onsuccess = ({ target }) => (attachment.url = target.result);
      }
    }).catch(() => {}); // those without a URL are named below
    this.#transact((_, lastUses) => {
      for (const { id } of attachments) lastUses.put(Date.now(), id);
    }).catch(() => {});
    this.#storedIds = new Set(attachments.map(({ id }) => id));
    for (const message of messagesOf(chat)) {
      message.attachments = message.attachments.filter(({ url }) => url);
    }
    const lost = attachments.filter(({ url }) => !url).map(({ name }) => name);
    if (lost.length > 0) {
      this.#warn("load", `Not restored, and no longer sent to the model: ${lost.join(", ")}.`);
    }
  }

  async #transact(work) {
    const database = await (this.#database ??= openDatabase());
    const transaction = database.transaction(["urls", "lastUses"], "readwrite");
    work(transaction.objectStore("urls"), transaction.objectStore("lastUses"));
    await new Promise((resolve, reject) => {
      transaction.oncomplete = resolve;
      transaction.onabort = () => reject(transaction.error ?? new Error("The browser refused."));
    });
  }

  #warn(topic, text) {
    if (text === (this.#warnings[topic] ?? "")) return;
    this.#warnings[topic] = text;
    byId("warning").textContent = Object.values(this.#warnings).filter(Boolean).join("\n");
  }
}

const notSaved = (error) =>
  `This chat cannot be saved, so a reload loses what you add. ${error.message}`;
const messagesOf = ({ turns, draft }) => [...turns.map(({ question }) => question), draft];
const attachmentsOf = (chat) => messagesOf(chat).flatMap(({ attachments }) => attachments);

/** In version 1, a message had `pictures` in place of `attachments`. */
function migrate(chat) {
  if (chat?.version !== 1) return chat;
  for (const message of messagesOf(chat)) {
    message.attachments = message.pictures.map((picture) => ({ ...picture, kind: "picture" }));
    delete message.pictures;
  }
  return { ...chat, version: 2 };
}

function openDatabase() {
  return new Promise((resolve, reject) => {
    const request = indexedDB.open("mmserve-playground", DATABASE_VERSION);
    request.onupgradeneeded = () => {
      for (const name of ["urls", "lastUses"]) request.result.createObjectStore(name);
    };
    request.onsuccess = () => resolve(request.result);
    request.onerror = () => reject(request.error);
  });
}

function deleteExpired(urls, lastUses) {
  lastUses.openCursor().onsuccess = ({ target: { result: cursor } }) => {
    if (cursor?.value < Date.now() - FILE_LIFE_MS) {
      urls.delete(cursor.key);
      cursor.delete();
    }
    cursor?.continue();
  };
}
