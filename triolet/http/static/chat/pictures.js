// Pictures: made ready once, when they are attached, since every later question sends them again.

import { element } from "../dom.js";
import { newId } from "../storage/ids.js";

const MAX_SIDE = 2048;
const MAX_PNG_CHARACTERS = 1_000_000;

/** The picture in `file`, upright, no larger than a model can use, and without its camera's notes. */
export async function readPicture(file) {
  const bitmap = await createImageBitmap(file).catch(() => {
    throw new Error(`This browser can’t read ${file.name} as a picture. It is damaged, or not a JPEG, PNG, WebP or GIF.`);
  });
  const scale = Math.min(1, MAX_SIDE / Math.max(bitmap.width, bitmap.height));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.max(1, Math.round(side * scale)));
  const canvas = element("canvas", { width, height });
  const context = Object.assign(canvas.getContext("2d"), { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height); // Or what is transparent would turn black in a JPEG.
  context.drawImage(bitmap, 0, 0, width, height);
  bitmap.close();

  // PNG keeps the text of a screenshot sharp, but is far too large for a photo.
  const png = file.type === "image/jpeg" ? null : canvas.toDataURL("image/png");
  const url = png && png.length <= MAX_PNG_CHARACTERS ? png : canvas.toDataURL("image/jpeg", 0.9);
  return { id: newId(), name: file.name, url };
}

export const thumbnail = ({ name, url }) => element("img", { src: url, alt: name || "Picture" });

/** Call `listener` with the files that are chosen in `input`, pasted, or dropped anywhere on the page. */
export function onFiles(input, listener) {
  input.addEventListener("change", () => {
    listener([...input.files]);
    input.value = "";
  });
  document.addEventListener("paste", (event) => {
    const { files, types } = event.clipboardData;
    const isRichText = types.includes("text/plain") && types.includes("text/html"); // Office adds a picture of it.
    if (!files.length || isRichText || event.target.closest?.("dialog")) return;
    event.preventDefault();
    listener([...files]);
  });
  for (const name of ["dragover", "dragleave", "drop"]) {
    document.addEventListener(name, (event) => {
      if (!event.dataTransfer.types.includes("Files")) return;
      event.preventDefault(); // Or the browser would leave the page to show the file.
      document.body.classList.toggle("dragging", name === "dragover");
      if (name === "drop") listener([...event.dataTransfer.files]);
    });
  }
}
