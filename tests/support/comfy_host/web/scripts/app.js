function add(parent, tag, properties) {
  document.querySelector(parent).append(Object.assign(document.createElement(tag), properties));
}

export const app = {
  registerExtension: (extension) => extension.setup(),
  queuePrompt: () => fetch("/prompt", { method: "POST", body: JSON.stringify({ node: "Decode" }) }),
  extensionManager: {
    toast: { add: ({ summary }) => add("#toasts", "li", { textContent: summary }) },
    registerSidebarTab: ({ title, render }) =>
      add("nav", "button", { textContent: title, onclick: () => render(document.querySelector("aside")) }),
  },
};
