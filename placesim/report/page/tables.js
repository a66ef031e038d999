
"use strict";
// Sorting and filtering go through all rows, and only the first of them are put on the page.
const FIRST_ROWS = 25;
const collator = new Intl.Collator("en", { numeric: true });

function enliven(root) {
  const columns = JSON.parse(root.querySelector("script").textContent);
  const headers = [...root.querySelectorAll("th")];
  const [input, more] = [root.querySelector("input"), root.querySelector(".more")];
  const textOf = (column, row) => column.texts[column.rows[row]];
  let order = columns[0].rows.map((_, row) => row);
  const lines = order.map((row) => columns.map((each) => textOf(each, row)).join("\n").toLowerCase());
  let limit = FIRST_ROWS;

  function draw() {
    const terms = input.value.toLowerCase().split(/\s+/).filter((term) => term && term !== "-");
    const has = (line, term) => (term[0] === "-" ? !line.includes(term.slice(1)) : line.includes(term));
    const found = order.filter((row) => terms.every((term) => has(lines[row], term)));
    const body = document.createElement("tbody");
    for (const row of found.slice(0, limit)) {
      const line = body.insertRow();
      for (const column of columns) {
        const cell = line.insertCell();
        cell.textContent = textOf(column, row);
        if (column.keys) cell.className = "number";
      }
    }
    root.querySelector("tbody").replaceWith(body);
    more.hidden = found.length <= limit;
    const [shown, matching, all] = [body.rows, found, order].map((each) => each.length.toLocaleString("en"));
    root.querySelector("[role=status]").textContent =
      `${shown} of ${matching} ${root.dataset.noun}` + (terms.length ? ` that match, of ${all}` : "");
  }

  // Numbers go from the largest down at first. Empty cells stay last.
  function sortBy(column, header) {
    const was = header.getAttribute("aria-sort");
    const rises = was ? was === "descending" : !column.keys;
    headers.forEach((each) => each.removeAttribute("aria-sort"));
    header.setAttribute("aria-sort", rises ? "ascending" : "descending");
    const compare = column.keys
      ? (a, b) => column.keys[column.rows[a]] - column.keys[column.rows[b]]
      : (a, b) => collator.compare(textOf(column, a), textOf(column, b));
    const isEmpty = (row) => Number(textOf(column, row) === "");
    order.sort((a, b) => isEmpty(a) - isEmpty(b) || (rises ? compare(a, b) : compare(b, a)));
    draw();
  }

  headers.forEach((header, at) => header.addEventListener("click", () => sortBy(columns[at], header)));
  input.addEventListener("input", draw);
  more.addEventListener("click", () => {
    limit *= 8;
    draw();
  });
  input.hidden = false;
  draw();
}

document.querySelectorAll(".table").forEach(enliven);
