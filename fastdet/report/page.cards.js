// The card of an event or an arrival, and the closer look at one.
const missingFolders = new Set();
let looked = { list: [], place: 0 };

function noteMissing(folder) {
  missingFolders.add(folder);
  byId("missing").hidden = false;
  byId("missing").textContent =
    `Some files are missing, from ${[...missingFolders].join(" and ")}. They belong beside this page: ask for the report's whole folder.`;
}

function photograph(number, [x, y, width, height]) {
  const onerror = ({ target }) => {
    noteMissing("thumbnails/");
    const place = { x: x + width / 2, y: y + height / 2, "font-size": width / 22 };
    target.replaceWith(svg("text", { class: "absent", ...place }, "The picture's file is missing"));
  };
  return svg("image", { href: data.pictures[number], x, y, width, height, preserveAspectRatio: "none", onerror });
}

function mark(kind, shape, label, { width, height }) {
  const inFractions = shape.flat().every((value) => value <= 1), size = Math.max(width, height) / 26;
  const points = shape.map(([x, y]) => (inFractions ? [x * width, y * height] : [x, y]));
  const x = Math.min(Math.max(points[0][0], 0) + size / 3, width - size * 0.65 * label.length);
  const y = Math.min(Math.max(points[0][1], 0) + size, height - size / 3);
  return [
    svg(kind === "line" ? "polyline" : "polygon", { class: kind, points }),
    label && svg("text", { class: "label", x, y, "font-size": size }, label),
  ];
}

function picture(event, isCloseUp = false) {
  const { width, height, boxes } = event, [whole, closeUp, x1, y1, x2, y2] = event.picture ?? [];
  const all = [0, 0, width, height], view = isCloseUp ? [x1, y1, x2 - x1, y2 - y1] : all;
  const parts = [svg("rect", { class: "frame", width, height })];
  if (event.picture) parts.push(isCloseUp && closeUp !== null ? photograph(closeUp, view) : photograph(whole, all));
  if (!isCloseUp) {
    for (const shape of data.excluded) parts.push(...mark("excluded", shape, "", event));
    for (const [name, shape] of data.zones) parts.push(...mark("zone", shape, zoneText(name), event));
    if (event.start !== null) data.lines.forEach((x, i) => parts.push(...mark("line", x, `Line ${i + 1}`, event)));
  }
  let d = "";
  for (let i = 0; i < boxes.length; i += 5) {
    // An arrival passes the filter by its best score, which its picture need not have.
    if (boxes[i + 4] >= filters.score || event.zone !== undefined) {
      d += `M${boxes[i]} ${boxes[i + 1]}H${boxes[i + 2]}V${boxes[i + 3]}H${boxes[i]}Z`;
    }
  }
  parts.push(svg("path", { class: "halo", d }), svg("path", { class: "box", d }));
  const clipped = svg("svg", { x: view[0], y: view[1], width: view[2], height: view[3], viewBox: view.join(" ") }, ...parts);
  return svg("svg", { class: "picture", viewBox: view.join(" ") }, clipped);
}

const zoneText = (name) => (/^\d+$/.test(name) ? `Zone ${name}` : name);

function whenText({ start, end, clock, endClock, frame }) {
  if (start === null) return [clock !== null && clockText(clock), frame && `page ${frame + 1}`].filter(Boolean).join(", ");
  if (clock === null) return duration(start, 1) + (end > start ? ` – ${duration(end, 1)}` : "");
  const until = (dateText(endClock) === dateText(clock) ? timeText : clockText)(endClock);
  return clockText(clock) + (until === timeText(clock) ? "" : ` – ${until}`);
}

function caption(event) {
  const most = 1 + event.further.filter((score) => score >= filters.score).length;
  const source = data.sources[event.source], hasOffset = event.start !== null && source.clock && source.clock !== "camera";
  const facts = [most > 1 && `up to ${most}`, event.zone && zoneText(event.zone), event.stays && "still there"].filter(Boolean);
  return html("div", { class: "caption" },
    html("div", { class: "row" },
      html("div", {}, html("b", { class: "name" }, data.classes[event.kind]), facts.length && span("quiet facts", ` ${facts.join(" · ")}`)),
      span("score", scoreText(event.score))),
    html("div", { class: "when" }, whenText(event)),
    html("div", { class: "quiet" }, span("source", source.name), hasOffset && `, at\u00a0${duration(event.start)}`));
}

function card(event, list) {
  const label = `Enlarge ${data.classes[event.kind]}, ${whenText(event)}`;
  return html("article", { class: "event", style: colour(event.kind) },
    html("button", { class: "enlarge", onclick: () => lookCloser(list, list.indexOf(event)), "aria-label": label }, picture(event)),
    caption(event),
    event.clip && html("button", { class: "plain play", onclick: () => lookCloser(list, list.indexOf(event), true) }, "Play the clip"));
}

function player(clip) {
  const onerror = ({ target }) => {
    noteMissing("clips/");
    target.replaceWith(html("p", { class: "absent" }, `The clip is missing, or this browser cannot play it: ${clip}`));
  };
  return Object.assign(html("video", { src: clip, controls: "", autoplay: "", playsinline: "", onerror }), { muted: true });
}

function lookCloser(list, place, plays = false) {
  const event = list[place], dialog = byId("closer");
  if (!event) return;
  looked = { list, place, plays };
  dialog.style = colour(event.kind);
  byId("about").replaceChildren(caption(event));
  byId("large").replaceChildren(...(plays && event.clip
    ? [player(event.clip)]
    : [event.picture && picture(event, true), picture(event)].filter(Boolean)));
  if (event.clip && !plays) byId("about").append(html("button", { class: "plain play", onclick: () => lookCloser(list, place, true) }, "Play the clip"));
  byId("previous").setAttribute("aria-disabled", !place);
  byId("next").setAttribute("aria-disabled", place + 1 === list.length);
  if (dialog.open) return;
  history.pushState({ looksCloser: true }, ""); // So that Back closes it, and stays on the page.
  dialog.showModal();
}

const lookOn = (steps) => lookCloser(looked.list, looked.place + steps, looked.plays);
byId("previous").onclick = () => lookOn(-1);
byId("next").onclick = () => lookOn(1);
byId("close").onclick = () => byId("closer").close();
byId("closer").onclick = ({ target }) => target === byId("closer") && target.close();
byId("closer").onkeydown = ({ key, target }) => {
  if (target.tagName !== "VIDEO" && (key === "ArrowLeft" || key === "ArrowRight")) lookOn(key === "ArrowLeft" ? -1 : 1);
};
byId("closer").onclose = () => {
  if (byId("closer").open) return;
  byId("large").replaceChildren();
  if (history.state?.looksCloser) history.back();
};
