// Markdown's blocks, drawn as they arrive.
//
// A whole line is drawn once and never touched again. Only the unfinished last line is taken back
// and drawn anew, so the cost of a write doesn't grow with the reply.

import { copyOnClick, element } from "../dom.js";
import { inline } from "./inline.js";

const MAX_LINE = 4096; // A longer line is drawn in pieces, or it alone would make writes slow.
const MAX_DEPTH = 12;

const QUOTE = /^ {0,3}>(?: |$)/; // The space tells it from ">>> 1 + 1" and ">= 5".
const ITEM = /^([ \t]*)(?:[-*+]|(\d{1,3})[.)]) +(?=\S)/; // "42." and "1989. Then" are answers, not lists.
const FENCE = /^( *)(`{3,}(?!.*`)|~{3,})\s*(.*)/;
const INDENTED = /^(?: {4}| {0,3}\t)\s*\S/;
const HEADING = /^ ?(#{1,6}) +(.*?)(?: +#+)? *$/s;
const RULE = /^ {0,3}([-*_])(?: *\1){2,} *$/;
const TABLE_RULE = /^(?=.*\|)(?=.*-)[ |:-]+$/;
const ONLY_MARKS = /^(?:[\s#>*+_`~|:-]|\d{1,3}[.)](?!\S))*\d{0,3}$/;

export class Markdown {
  #root;
  #pending = "";
  #open = []; // The quotes and list items that the last line was in, outermost first.
  #leaf = null; // The paragraph, code or table that the next line may add to.
  #cut = null; // Where the rest of an overlong line goes.
  #draft = null; // How to take back the unfinished line.

  constructor(root) {
    this.#root = root;
  }

  write(text) {
    this.#takeBack();
    const lines = (this.#pending + text.replaceAll("\r", "")).split("\n");
    const last = lines.pop();
    for (const line of lines) this.#finishLine(this.#shorten(line));
    this.#pending = this.#shorten(last);

    const undecided = this.#leaf?.fence ? /^[\s>`~]*$/ : ONLY_MARKS;
    if (!undecided.test(this.#pending)) this.#drawDraft();
  }

  /** Draw all that was held back. Marks that were never closed are text after all. */
  end() {
    this.#takeBack();
    if (this.#pending) this.#finishLine(this.#pending);
    this.#pending = "";
  }

  #drawDraft() {
    this.#draft = { open: this.#open, leaf: this.#leaf, nodes: [] };
    this.#draw(this.#pending);
  }

  #takeBack() {
    if (!this.#draft) return;
    for (const node of this.#draft.nodes) node.remove();
    ({ open: this.#open, leaf: this.#leaf } = this.#draft);
    this.#draft = null;
  }

  #finishLine(line) {
    this.#draw(line);
    this.#cut = null;
  }

  /** Draw the front of an overlong line for good, and return the rest. */
  #shorten(line) {
    while (line.length > MAX_LINE) {
      const space = line.lastIndexOf(" ", MAX_LINE);
      const end = space > 0 ? space : MAX_LINE;
      this.#cut = this.#draw(line.slice(0, end));
      line = line.slice(end);
    }
    return line;
  }

  /** Draw a line, and return the node that its text went to, if any. */
  #draw(line) {
    if (this.#cut) return this.#addText(this.#cut, line);
    const [depth, rest] = this.#matchOpen(line);
    // Models often fail to indent the code in a list item.
    if (this.#leaf?.fence && !this.#open.slice(depth).some(({ quote }) => quote)) return this.#addCode(rest);

    const staysInside = depth === this.#open.length;
    if (this.#leaf?.indented && staysInside && (INDENTED.test(rest) || !rest.trim())) return this.#addIndented(rest);
    if (this.#leaf?.table && staysInside && rest.includes("|")) return this.#addRow(rest);
    if (this.#leaf?.paragraph && this.#leaf.line.includes("|") && TABLE_RULE.test(rest)) {
      return this.#turnIntoTable(rest);
    }
    const paragraph = this.#leaf?.paragraph;
    const startsBlock =
      [QUOTE, FENCE, INDENTED, HEADING, RULE, /^\s*$/].some((mark) => mark.test(rest)) || matchItem(rest, depth);
    if (paragraph && !startsBlock) return this.#addToParagraph(paragraph, rest);

    this.#open = this.#open.slice(0, depth);
    this.#leaf = null;
    return this.#startLeaf(this.#openMore(rest), Boolean(paragraph));
  }

  /** How many of the open quotes and items go on in this line, and what follows their marks. */
  #matchOpen(line) {
    let depth = 0;
    for (const { quote, least, indent } of this.#open) {
      const spaces = line.search(/[^ ]|$/);
      if (quote && QUOTE.test(line)) line = line.replace(QUOTE, "");
      else if (!quote && line[0] === "\t") line = line.slice(1);
      else if (!quote && (spaces >= least || !line.trim())) line = line.slice(Math.min(spaces, indent));
      else break;
      depth++;
    }
    return [depth, line];
  }

  #openMore(line) {
    while (this.#open.length < MAX_DEPTH && !RULE.test(line)) {
      const mark = line.match(QUOTE) ?? matchItem(line, this.#open.length);
      if (!mark) break;
      this.#open.push(QUOTE.test(line) ? { quote: true, node: this.#add("blockquote") } : this.#startItem(mark));
      line = line.slice(mark[0].length);
    }
    return line;
  }

  #startItem([mark, spaces, number]) {
    const tag = number ? "ol" : "ul";
    let list = this.#parent.lastElementChild;
    if (list?.localName !== tag) list = this.#add(tag);
    const item = this.#append(list, element("li", number ? { value: number } : {}));
    // Models nest by two spaces under "1. ", where CommonMark asks for three.
    return { node: item, least: spaces.length + 2, indent: mark.length };
  }

  #startLeaf(line, followsText) {
    let match;
    if ((match = line.match(FENCE))) {
      const code = element("code");
      const copy = copyOnClick(element("button", { type: "button", className: "quiet" }, "Copy"), () => code.textContent);
      const caption = element("figcaption", {}, element("span", {}, match[3]), copy);
      this.#add("figure").append(caption, element("pre", { tabIndex: 0 }, code));
      this.#leaf = { code, fence: match[2], indent: match[1].length };
    } else if (INDENTED.test(line)) {
      const code = element("code");
      this.#add("pre", { className: followsText ? "indented attached" : "indented", tabIndex: 0 }).append(code);
      this.#leaf = { indented: code, gap: "" };
      return this.#addIndented(line);
    } else if ((match = line.match(HEADING))) {
      // The page's own headings take the first two levels.
      return this.#addText(this.#add(`h${Math.min(match[1].length + 2, 6)}`), match[2]);
    } else if (RULE.test(line)) {
      this.#add("hr");
    } else if (line.trim()) {
      return this.#addToParagraph(this.#add("p"), line);
    }
  }

  #addToParagraph(paragraph, line) {
    const previous = paragraph.lastChild;
    if (previous) this.#append(paragraph, element("br"));
    this.#leaf = { paragraph, line, previous };
    const isIndented = !this.#open.length && line.startsWith("  "); // Some models begin with one space.
    return this.#addText(paragraph, isIndented ? line : line.trimStart());
  }

  #addCode(line) {
    const { code, fence, indent } = this.#leaf;
    const text = line.slice(Math.min(line.search(/[^ ]|$/), indent));
    if (/^ {0,3}(`+|~+)\s*$/.test(text) && text.includes(fence)) this.#leaf = null;
    else return this.#addText(code, (code.firstChild ? "\n" : "") + text);
  }

  /** Code without a fence keeps all its indentation, since the line before may be part of it. */
  #addIndented(line) {
    const { indented, gap } = this.#leaf;
    const isBlank = !line.trim(); // Blank lines count only once more code follows them.
    this.#leaf = { indented, gap: isBlank ? `${gap}\n` : "\n" };
    if (!isBlank) return this.#addText(indented, gap + line);
  }

  /** A header is text, like "|x| + |y|", until the rule under it comes. */
  #turnIntoTable(rule) {
    const { paragraph, line, previous } = this.#leaf;
    while (paragraph.lastChild !== previous) paragraph.lastChild.remove();
    if (!previous) paragraph.remove();
    this.#leaf = { table: this.#add("table", { tabIndex: 0 }), alignments: [] };
    this.#addRow(line);
    this.#addRow(rule);
  }

  #addRow(line) {
    const { table, alignments } = this.#leaf;
    const escaped = line.replace(/`[^`]*`/g, (code) => code.replace(/\\?\|/g, "\\|")); // Models forget to, in code.
    const texts = escaped.trim().replace(/^\||(?<!\\)\|$/g, "").split(/(?<!\\)\|/).map((text) => text.trim());
    const isHeader = !table.firstChild;
    if (!isHeader && !alignments.length && TABLE_RULE.test(line)) {
      alignments.push(...texts.map((text) => (text.endsWith(":") ? (text[0] === ":" ? "center" : "right") : "")));
      [...table.firstChild.cells].forEach((cell, column) => align(cell, alignments[column]));
      return;
    }
    const row = this.#append(table, element("tr"));
    texts.forEach((text, column) => {
      const growing = this.#draft !== null && column === texts.length - 1;
      const cell = element(isHeader ? "th" : "td", {}, ...inline(text.replaceAll("\\|", "|"), growing));
      align(row.appendChild(cell), alignments[column]);
    });
    return row.lastChild;
  }

  #addText(parent, text) {
    for (const part of parent.localName === "code" ? [text] : inline(text, this.#draft !== null)) {
      this.#append(parent, typeof part === "string" ? new Text(part) : part);
    }
    return parent;
  }

  get #parent() {
    return this.#open.at(-1)?.node ?? this.#root;
  }

  #add(tag, properties) {
    return this.#append(this.#parent, element(tag, properties));
  }

  #append(parent, node) {
    this.#draft?.nodes.push(node);
    return parent.appendChild(node);
  }
}

/** Outside a list, a line that starts with a plus or is deeply indented is more likely a sum or code. */
function matchItem(line, depth) {
  return depth || !(INDENTED.test(line) || /^\s*\+/.test(line)) ? line.match(ITEM) : null;
}

function align(cell, alignment) {
  if (alignment) cell.className = alignment;
}
