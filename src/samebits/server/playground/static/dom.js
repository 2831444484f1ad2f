export const byId = (id) => document.getElementById(id);

/** Strings become text nodes, so nothing that a model or a server says is ever read as markup. */
export function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

export const count = (number, noun) => `${number.toLocaleString("en")} ${noun}${number === 1 ? "" : "s"}`;
