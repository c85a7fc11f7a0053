// Timelines, counts by period, and the totals of classes and lines.
const TIMELINE_WIDTH = 1000, MOST_LABELS = 6;

function timeline([sources, own]) {
  const { name, clock } = data.sources[sources[0]], watched = sources.flatMap((x) => data.sources[x].watched);
  const start = watched.reduce((a, x) => Math.min(a, x[0]), Infinity), end = watched.reduce((a, x) => Math.max(a, x[1]), start);
  const scale = TIMELINE_WIDTH / (end - start || 1), spanOf = (x) => (clock ? [x.clock, x.endClock] : [x.start, x.end]);
  const bars = (spans) => spans.map(([from, to]) => {
    const width = Math.max(3, (to - from) * scale);
    return `M${Math.min((from - start) * scale, TIMELINE_WIDTH - 3)} 0h${width}v1h${-width}Z`;
  }).join("");
  const lanes = [...groupBy(own, (x) => x.kind)].sort((a, b) => a[0] - b[0]).flatMap(([kind, lane]) => {
    const onclick = ({ clientX, currentTarget, detail }) => {
      const { left, width } = currentTarget.getBoundingClientRect();
      const time = detail ? start + ((clientX - left) / width) * (end - start) : start; // A key has no place.
      const distances = lane.map(spanOf).map(([from, to]) => Math.max(from - time, time - to, 0));
      lookCloser(lane, distances.reduce((best, x, place) => (x < distances[best] ? place : best), 0));
    };
    const label = `${data.classes[kind]} in ${name}: ${counted(lane.length, view().noun)}`;
    return [
      span("quiet", data.classes[kind]),
      html("button", { class: "lane", style: colour(kind), "aria-label": label, onclick },
        svg("svg", { viewBox: `0 0 ${TIMELINE_WIDTH} 1`, preserveAspectRatio: "none" },
          svg("path", { class: "watched", d: bars(watched) }),
          svg("path", { class: view().items === arrivals ? "stay" : "", d: bars(lane.map(spanOf)) }),
          svg("path", { d: bars(lane.map(spanOf).map(([from]) => [from, from])) }))),
    ];
  });
  const tick = (time) => (!clock ? duration(time, end - start < 20 ? 1 : 0) : end - start > DAY ? `${dayText(time)} ${timeText(time).slice(0, 5)}` : timeText(time));
  const dates = clock && [...new Set([dateText(start), dateText(end)])].join(" – ");
  const more = sources.length > 1 && `and ${counted(sources.length - 1, "more file")}`;
  return html("div", { class: "timeline" },
    html("div", { class: "title row" },
      html("div", {}, html("b", {}, name), span("quiet", ` ${[more, dates].filter(Boolean).join(", ")}`)),
      span("quiet", counted(own.length, view().noun))),
    ...lanes,
    own.length && html("div", { class: "axis row quiet" }, ...[0, 0.25, 0.5, 0.75, 1].map((x) => span("", tick(start + x * (end - start))))));
}

function periodText(period, isShort = false) {
  const [start, hasClock] = data.periods[period];
  if (!hasClock) return isShort ? duration(start) : `${duration(start)} into a video without a clock`;
  const time = timeText(start).slice(0, data.every % 60 ? 8 : 5);
  if (data.every % DAY === 0) return (isShort ? dayText : dateText)(start);
  return isShort ? `${time}\n${dayText(start)}` : `${dateText(start)} ${time}`;
}

function periodLength() {
  const [seconds, noun] = [[DAY, "day"], [3600, "hour"], [60, "minute"], [1, "second"]].find(([x]) => data.every % x === 0);
  return data.every === seconds ? noun : counted(data.every / seconds, noun);
}

// `items` have passed every filter but the period's. `column` names an item's column in the table.
function chart(noun, items, column) {
  const byPeriod = groupBy(items, (x) => x.period), total = (group) => sum(group ?? [], (x) => x.count ?? 1);
  const totals = data.periods.map((_, period) => total(byPeriod.get(period))), most = Math.max(1, ...totals);
  const labelStep = Math.ceil(totals.length / MOST_LABELS), id = `${noun}-chart`;
  const bars = data.periods.map(([start], period) => {
    const parts = [...groupBy(byPeriod.get(period) ?? [], (x) => x.kind)].sort((a, b) => b[0] - a[0]);
    const title = `${periodText(period)}: ${counted(totals[period], noun)}`;
    const followsPause = period && Math.abs(start - data.periods[period - 1][0]) > data.every;
    return html("button", {
      id: `${id}-${period}`, class: `bar${followsPause ? " after-pause" : ""}`, title, "aria-label": title,
      "aria-pressed": filters.period === period, tabindex: period === (filters.period ?? 0) ? 0 : -1,
      onclick: () => change({ period: filters.period === period ? null : period }),
      onkeydown: ({ key }) => byId(`${id}-${period + { ArrowLeft: -1, ArrowRight: 1 }[key]}`)?.focus(),
    },
    totals.length <= 32 && span("total", grouped(totals[period])),
    ...parts.map(([kind, group]) => html("i", { style: `${colour(kind)}; height: ${(96 * total(group)) / most}px` })),
    period % labelStep === 0 && span("tick", periodText(period, true)));
  });
  const table = () => {
    const columns = [...new Set(items.map(column))].sort();
    return html("table", {},
      html("tr", {}, ...["From", ...columns, "All"].map((x) => html("th", {}, x))),
      ...totals.map((all, period) => {
        const cells = groupBy(byPeriod.get(period) ?? [], column);
        return html("tr", {}, ...[periodText(period), ...columns.map((x) => grouped(total(cells.get(x)))), grouped(all)].map((x) => html("td", {}, x)));
      }));
  };
  const ontoggle = ({ target }) => target.querySelector("table") || target.append(table());
  const details = html("details", { id: `${noun}-table`, ontoggle }, html("summary", { class: "quiet" }, "As a table"));
  details.open = Boolean(byId(details.id)?.open);
  const hasPause = bars.some((x) => x.matches(".after-pause"));
  return html("section", { id },
    html("h2", { class: "row" }, `${noun[0].toUpperCase()}${noun.slice(1)}s in each ${periodLength()}`, span("quiet", `at most ${grouped(Math.max(0, ...totals))}`)),
    html("div", { class: "bars" }, ...bars),
    hasPause && html("p", { class: "quiet" }, "A dashed line stands for periods that were not recorded."),
    details);
}

function lineTotals(shown) {
  const byLine = groupBy(shown, (x) => x.line);
  return data.lines.map((_, place) => {
    const groups = [...groupBy(byLine.get(place + 1) ?? [], (x) => `${data.classes[x.kind]} ${x.direction}`)].sort();
    return html("p", {}, html("b", {}, `Line ${place + 1}`), !groups.length && span("quiet", "Nothing crossed."),
      ...groups.map(([what, group]) => html("span", { class: "name", style: colour(group[0].kind) }, `${grouped(sum(group, (x) => x.count))} ${what}`)));
  });
}

// `items` have passed every filter but the classes'.
function classTotals(items) {
  const byKind = groupBy(items, (x) => x.kind), most = Math.max(1, ...[...byKind.values()].map((x) => x.length));
  const known = new Set([...view().items, ...crossings].map((x) => x.kind));
  return data.classes.flatMap((name, kind) => {
    const own = byKind.get(kind) ?? [], isChosen = filters.classes.includes(name);
    const seconds = view().items === events && sum(own, (x) => x.end - x.start);
    const photos = new Set(own.filter((x) => x.start === null).map((x) => x.source)).size;
    const facts = [seconds && `lasting ${duration(seconds)}`, photos && `in ${counted(photos, "photo")}`];
    return known.has(kind) || isChosen
      ? [html("button", { id: `class-${kind}`, class: "class", style: colour(kind), "aria-pressed": isChosen, onclick: () => toggleClass(name) },
        html("div", { class: "row" }, html("b", {}, name), span("", counted(own.length, view().noun))),
        html("i", { style: `width: ${(100 * own.length) / most}%` }),
        span("quiet", facts.filter(Boolean).join(" · ")))]
      : [];
  });
}
