// What all dialogs share: only their main button does anything, and Cancel is the same as Esc.

/** Open `dialog`, and call `onAccept` if it is submitted and `onCancel` if it is closed otherwise. */
export function openDialog(dialog, onAccept, onCancel = () => {}) {
  const finish = (action) => (event) => {
    event.preventDefault();
    dialog.close();
    action();
  };
  dialog.querySelector("form").onsubmit = finish(onAccept);
  dialog.querySelector(".cancel").onclick = dialog.oncancel = finish(onCancel);
  dialog.showModal();
}
