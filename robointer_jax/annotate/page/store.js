// One episode's marks, and their way to the server. Each save names the revision that it changes.

export async function request(path, options) {
  const response = await fetch(path, options);
  if (!response.ok) throw Object.assign(new Error(await response.text()), { status: response.status });
  return response.json();
}

const UNREACHABLE = "The server does not answer. If it was restarted, open its new address.";

export class Store {
  history = [];
  problem = "";
  status = {};
  isDirty = false;
  isSaving = false;
  isOvertaken = false; // Another tab saved first.
  #edits = 0;
  #saving = null;

  constructor(key, episode, changed) {
    Object.assign(this, { key, episode, changed, marks: episode.marks, revision: episode.revision });
    this.saved = episode.marks;
  }

  static async open(key, changed) {
    return new Store(key, await request(`episodes/${key}`), changed);
  }

  // Edits of one `kind` in a row, such as keystrokes in a field, are undone together.
  edit(change, kind = null) {
    if (this.isOvertaken) return this.changed();
    const marks = structuredClone(this.marks);
    change(marks);
    if (JSON.stringify(marks) === JSON.stringify(this.marks)) return this.changed();
    if (marks.verdict === this.marks.verdict) marks.verdict = "open";
    if (!kind || this.history.at(-1)?.kind !== kind) this.history.push({ marks: this.marks, kind });
    this.#replace(marks);
  }

  undo() {
    if (this.history.length && !this.isOvertaken) this.#replace(this.history.pop().marks);
  }

  #replace(marks) {
    Object.assign(this, { marks, isDirty: true, problem: "" });
    this.#edits++;
    this.save();
    this.changed();
  }

  // Resolves to whether all is saved.
  async save() {
    this.#saving ??= this.#send().finally(() => (this.#saving = null));
    await this.#saving;
    return !this.isDirty;
  }

  async #send() {
    this.isSaving = true;
    while (this.isDirty && !this.isOvertaken) {
      const { marks, revision } = this;
      try {
        const body = JSON.stringify({ marks, revision });
        this.revision = (await request(`episodes/${this.key}`, { method: "PUT", body })).revision;
        Object.assign(this, { saved: marks, isDirty: this.marks !== marks, problem: "" });
      } catch (error) {
        this.problem = error.status && error.status !== 404 ? error.message : UNREACHABLE;
        this.isOvertaken = error.status === 409;
        if (error.status === 400 || error.status === 413) {
          Object.assign(this, { marks: this.saved, isDirty: false });
          this.history.pop();
        }
        break;
      }
    }
    this.isSaving = false;
    this.changed();
  }

  // Takes in what the tracker or another tab has done, and retries a save that failed.
  async poll() {
    if (this.isDirty) return this.isOvertaken || this.save();
    const edits = this.#edits;
    try {
      const status = await request(`episodes/${this.key}/status`);
      const episode = status.writes === this.episode.writes ? this.episode : await request(`episodes/${this.key}`);
      const isSame = episode === this.episode && JSON.stringify(status) === JSON.stringify(this.status);
      if (edits !== this.#edits || (isSame && this.problem !== UNREACHABLE)) return;
      if (episode.revision > this.revision) {
        Object.assign(this, { marks: episode.marks, saved: episode.marks, revision: episode.revision, history: [] });
      }
      Object.assign(this, { episode, status, problem: this.problem === UNREACHABLE ? "" : this.problem });
    } catch (error) {
      this.problem = error.status && error.status !== 404 ? error.message : UNREACHABLE;
    }
    this.changed();
  }
}
