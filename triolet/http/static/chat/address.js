// The open chat is named after the "#" of the page's address. So a reload brings it back, Back and
// Forward move between chats, and the server never hears which is open.

export const chatInAddress = () => location.hash.slice(1);
export const turnInAddress = () => history.state?.shownId;
export const addressOf = (chatId) => (chatId ? `#${chatId}` : location.pathname + location.search);
export const onAddressChange = (listener) => addEventListener("popstate", listener);

export function goToChat(chatId) {
  if (chatId !== chatInAddress()) history.pushState(null, "", addressOf(chatId));
  dispatchEvent(new PopStateEvent("popstate"));
}

/** Note what is in view, with no new entry for the Back button. */
export function keepInAddress(chatId, shownId) {
  history.replaceState({ shownId }, "", addressOf(chatId));
}
