const table = document.querySelector("#board"), rows = [...table.tBodies];
const form = document.querySelector("form"), { search, order, verdict } = form.elements;
const headers = [...table.querySelectorAll("th[data-key]")];
const places = new Map(rows.map((row, place) => [row, place]));

function filter() {
  const words = search.value.toLowerCase().split(/\s+/);
  for (const row of rows) {
    const named = words.every((word) => row.dataset.model.toLowerCase().includes(word));
    row.hidden = !named || (verdict.value !== "" && !row.dataset.verdicts.split(" ").includes(verdict.value));
  }
  const shown = rows.filter((row) => !row.hidden).length;
  form.querySelector("output").value = shown ? `${shown} of ${rows.length} shown` : "No model matches";
}

function sort(key, direction) {
  const sign = direction === "ascending" ? 1 : -1;
  const compare = (one, other) => {
    const [a, b] = [one.dataset[key], other.dataset[key]];
    // A model that failed has no figures, and stays last either way.
    if (a === undefined || b === undefined) return (a === undefined) - (b === undefined);
    return sign * (key === "model" ? a.localeCompare(b, undefined, { numeric: true }) : a - b);
  };
  table.append(...rows.sort((one, other) => compare(one, other) || places.get(one) - places.get(other)));
  for (const header of headers) {
    header.dataset.key === key ? header.setAttribute("aria-sort", direction) : header.removeAttribute("aria-sort");
  }
  order.value = key;
}

for (const header of headers) {
  const { key, first } = header.dataset, button = header.querySelector("button");
  button.disabled = false;
  button.addEventListener("click", () => {
    const now = header.getAttribute("aria-sort");
    sort(key, now ? (now === "ascending" ? "descending" : "ascending") : first);
  });
}
order.addEventListener("change", () => sort(order.value, headers.find((each) => each.dataset.key === order.value).dataset.first));
form.addEventListener("input", filter);
form.addEventListener("submit", (event) => event.preventDefault());
form.hidden = false;
filter();
