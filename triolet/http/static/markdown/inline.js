// Markdown within a line: code, emphasis and links.
//
// Models write arithmetic, code and paths in the middle of prose, and CommonMark would take
// characters out of those. So emphasis must stand around whole words, and a backslash always stays.

import { element } from "../dom.js";

const TOKEN = new RegExp(
  [
    /(?<ticks>`+)(?!`)(?:(?<code>.*?[^`])\k<ticks>(?!`))?/,
    /!?\[(?<label>[^[\]]*)\]\((?<target>(?:[^\s()]|\([^\s()]*\))*)(?:\s+"[^"]*")?\)/,
    /!?\[(?<unfinished>[^[\]]*)(?:\](?:\([^)]*)?)?$/,
    /<(?<bracketed>(?:https?:\/\/|mailto:)[^\s<>]+)>/,
    /(?<bare>\bhttps?:\/\/(?:[^\s<>()`]|\([^\s<>()]*\))*(?:[\w/=#](?<!_)|\([^\s<>()]*\)))/,
    /(?<run>\*+|_+|~~)/,
  ].map((pattern) => pattern.source).join("|"),
  "gs",
);
const UNSPACED = /[\p{scx=Han}\p{scx=Hiragana}\p{scx=Katakana}\p{scx=Hangul}\p{scx=Thai}\uff00-\uffef]/u;
const BEFORE_OPENER = /[\s"'*_~([¿¡—–\p{Pi}\p{Extended_Pictographic}\p{Cs}\ufe0f]/u;
const AFTER_CLOSER = /[\s"'*_~)\].,:;!?…—–\-/<\p{Pf}\p{Extended_Pictographic}\p{Cs}]/u;
const NEVER_FIRST = /[\s.,;/\\)\]=]/;
const NEVER_LAST = /[\s/\\([]/;

/** The nodes and strings for `text`. While it is `growing`, what is open counts as closed. */
export function inline(text, growing = false, links = true) {
  const parts = [];
  const openers = [];
  let position = 0;
  for (const { 0: source, index, groups: token } of text.matchAll(TOKEN)) {
    parts.push(text.slice(position, index));
    position = index + source.length;
    if (token.code) {
      parts.push(element("code", {}, token.code.replace(/^ (.+) $/, "$1")));
    } else if (token.ticks && growing) {
      const code = text.slice(position);
      if (code) parts.push(element("code", {}, code));
      position = text.length;
      break;
    } else if (token.target !== undefined) {
      parts.push(link(token.target, inline(token.label || token.target, false, false)) ?? source);
    } else if (token.unfinished !== undefined) {
      const [bracket] = source.match(/^!?\[/);
      if (growing) parts.push(...inline(token.unfinished, true, false));
      else parts.push(bracket, ...inline(source.slice(bracket.length), false, links));
    } else if (links && (token.bracketed || token.bare)) {
      const target = token.bracketed ?? token.bare;
      parts.push(link(target, [target]) ?? source);
    } else if (token.run) {
      if (growing && position === text.length) continue; // Only what follows can tell what it is.
      delimit(parts, openers, token.run, text[index - 1] ?? " ", text[position] ?? " ");
    } else {
      parts.push(source);
    }
  }
  parts.push(text.slice(position));
  while (growing && openers.length) close(parts, openers, parts[openers.at(-1).index].length);
  return parts;
}

/** An image is a link too, since loading one would tell its host what the model wrote. */
function link(target, children) {
  if (!/^(https?:\/\/|mailto:)/i.test(target)) return null;
  return element("a", { href: target, target: "_blank", rel: "noopener noreferrer" }, ...children);
}

/** Whether a run of `*`, `_` or `~` between these two characters may open emphasis, and close it. */
function roles(run, before, after) {
  const isQuoted = before === after && `"'`.includes(before);
  if (isQuoted || run.length > 3 || run.startsWith("__")) return {}; // As in "*", or in __init__.
  // Some scripts show no words. A lone mark among their letters is more likely a product than italics.
  const isUnspaced = run.length > 1 && UNSPACED.test(before + after);
  const isBold = run === "**"; // It is rare in code, so it may also follow a label or join two words.
  return {
    opens: !NEVER_FIRST.test(after) && (isUnspaced || BEFORE_OPENER.test(before) || (isBold && ":/-".includes(before))),
    closes: !NEVER_LAST.test(before) && (isUnspaced || AFTER_CLOSER.test(after) || (isBold && before === ":")),
  };
}

/** A run closes what it can. The rest of it may open. */
function delimit(parts, openers, run, before, after) {
  const { opens, closes } = roles(run, before, after);
  const pairsWith = (opener) =>
    opener.run[0] === run[0] && !((opens || opener.closes) && opener.run.length + run.length === 3);

  let left = run.length;
  while (closes && left && openers.some(pairsWith)) {
    openers.length = openers.findLastIndex(pairsWith) + 1;
    left -= close(parts, openers, left);
  }
  if (left && opens) openers.push({ run, closes, index: parts.length });
  parts.push(run.slice(0, left));
}

/** Wrap what follows the last opener, using at most `most` of its marks, and return how many. */
function close(parts, openers, most) {
  const { index, run } = openers.at(-1);
  const used = Math.min(2, most, parts[index].length);
  const tag = run[0] === "~" ? "del" : used === 2 ? "strong" : "em";
  parts.push(element(tag, {}, ...parts.splice(index + 1)));
  parts[index] = parts[index].slice(used);
  if (!parts[index]) openers.pop();
  return used;
}
