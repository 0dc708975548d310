export const api = Object.assign(new EventTarget(), { fetchApi: (route, options) => fetch(route, options) });

const socket = new WebSocket(`ws://${location.host}/ws`);
socket.onopen = () => api.dispatchEvent(new Event("reconnected"));
socket.onclose = () => api.dispatchEvent(new Event("reconnecting"));
socket.onmessage = ({ data }) => api.dispatchEvent(new Event(JSON.parse(data).type));
