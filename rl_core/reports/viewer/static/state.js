// The page's state, which lives in the address after the #, and its requests to the server.

// The token leaves the address at once. Storage belongs to one port, unlike a cookie, and lets MLflow's links work.
const givenToken = new URLSearchParams(location.search).get("token");
if (givenToken) {
  localStorage.setItem("token", givenToken);
  history.replaceState(null, "", location.pathname + location.hash);
}

const encode = (values) => new URLSearchParams(Object.entries(values).filter(([, value]) => (value ?? "") !== ""));

export const state = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

export const href = (changes) => `#${encode({ ...state(), ...changes })}`;

export function go(changes) {
  location.hash = href(changes);
}

export async function ask(route, parameters = {}) {
  const headers = { Authorization: `Bearer ${localStorage.getItem("token")}` };
  const response = await fetch(`api/${route}?${encode(parameters)}`, { headers }).catch(() => {
    throw new Error("The viewer has stopped. Start winnow view again, and open its new address.");
  });
  const answer = await response.json().catch(() => ({ error: "The viewer failed. Its terminal says why." }));
  if (!response.ok) throw new Error(answer.error);
  return answer;
}
