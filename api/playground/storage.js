// Keeps a tab's chat across reloads. The text is in sessionStorage, which can still be written
// while the page closes. The pictures would not fit there, so they are in IndexedDB.

import { byId } from "./dom.js";

const VERSION = 1; // of the text
const DATABASE_VERSION = 1;
const KEY = `mmserve-playground ${location.pathname}`; // a proxy may put several on one origin
const DELAY_MS = 250;
// A closing tab cannot be told from a reloading one, so its pictures are deleted by a later visit.
const PICTURE_LIFE_MS = 7 * 24 * 60 * 60 * 1000;
const LEFT_ALONE = "It is left as it is, and nothing else is saved until you press New chat.";

export class ChatStorage {
  #snapshot;
  #timer = null;
  #written = null;
  #storedIds = new Set();
  #database = null;
  #warnings = {};
  #isLoaded = false;
  #holdsUnreadableChat = false; // which a later release, or a reload, may still read

  /** `snapshot` gives the chat as plain data, in which each picture is {id, name, url}. */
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
      const chat = JSON.parse(text);
      if (chat && chat.version !== VERSION) {
        throw new Error(`It has version ${chat.version}, and this page reads ${VERSION}.`);
      }
      if (chat) {
        await this.#loadPictures(chat);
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
      this.#savePictures(picturesOf(chat)); // only now, as the text before may need other ones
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

  async #savePictures(pictures) {
    const before = this.#storedIds;
    const ids = (this.#storedIds = new Set(pictures.map(({ id }) => id)));
    const added = pictures.filter(({ id }) => !before.has(id));
    const removed = [...before].filter((id) => !ids.has(id));
    if (pictures.length === 0) this.#warn("pictures", "");
    if (added.length + removed.length === 0) return;
    try {
      await this.#transact((urls, lastUses) => {
        for (const id of removed) [urls, lastUses].forEach((store) => store.delete(id));
        for (const { id, url } of added) {
          urls.put(url, id);
          lastUses.put(Date.now(), id);
        }
      });
    } catch (error) {
      if (added.length === 0) return;
      this.#warn("pictures", `Pictures cannot be saved, so a reload loses them. ${error.message}`);
    }
  }

  async #loadPictures(chat) {
    const pictures = picturesOf(chat);
    if (pictures.length === 0) return;
    await this.#transact((urls, lastUses) => {
      for (const picture of pictures) {
        urls.get(picture.id).onsuccess = ({ target }) => (picture.url = target.result);
        lastUses.put(Date.now(), picture.id);
      }
    }).catch(() => {}); // those without a URL are named below
    this.#storedIds = new Set(pictures.map(({ id }) => id));
    for (const message of messagesOf(chat)) {
      message.pictures = message.pictures.filter(({ url }) => url);
    }
    const lost = pictures.filter(({ url }) => !url).map(({ name }) => name);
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
const picturesOf = (chat) => messagesOf(chat).flatMap(({ pictures }) => pictures);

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
    if (cursor?.value < Date.now() - PICTURE_LIFE_MS) {
      urls.delete(cursor.key);
      cursor.delete();
    }
    cursor?.continue();
  };
}
