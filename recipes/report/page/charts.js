// Draws the charts that charts.py and coverage.py describe, with Bokeh's models and the style sheet's colours.
"use strict";

(() => {
  const { Models, embed } = Bokeh;
  const { Document } = Bokeh.require("document");
  const make = (name, properties = {}) => new Models[name](properties);
  const styled = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
  const [x, y] = [{ field: "x" }, { field: "y" }];
  const columns = (points) => ({ x: points.map((point) => point[0]), y: points.map((point) => point[1]) });
  const MOST_DOTS = 40;
  const percent = (share) => `${(100 * share).toFixed(1)}%`;

  // What a chart may have along its x axis: how that is ticked, and how a place on it is read out.
  const STEPS = {
    ticks: { min_interval: 1, desired_num_ticks: 4 },
    format: "0,0",
    place: (step) => `at step ${step.toLocaleString("en")}`,
  };
  const COVERAGE = { ticks: {}, format: "0%", place: (share) => `of the surest ${percent(share)}` };

  function add(plot, glyph, properties, points) {
    const renderer = make("GlyphRenderer", {
      data_source: make("ColumnDataSource", { data: columns(points) }),
      glyph: make(glyph, properties),
    });
    plot.add_renderers(renderer);
    return renderer;
  }

  function addCurve(plot, curve) {
    const colour = styled(curve.colour);
    const line = { x, y, line_color: colour, line_width: 2, line_join: "round" };
    if (curve.gaps.length) {
      const mark = { x, line_color: styled("rejected"), line_dash: "dotted" };
      add(plot, "VSpan", mark, curve.gaps.map((step) => [step, 0]));
    }
    if (curve.trend.length) {
      add(plot, "Line", { ...line, line_width: 1, line_alpha: 0.3 }, curve.points);
      add(plot, "Line", line, curve.trend);
    } else if (curve.points.length <= (curve.is_held_out ? MOST_DOTS : 1)) {
      // Dashed, since nothing is known of the way between two scores that lie far apart.
      add(plot, "Line", { ...line, line_dash: [5, 4] }, curve.points);
      add(plot, "Scatter", { x, y, size: 9, fill_color: colour, line_color: styled("card") }, curve.points);
    } else {
      add(plot, "Line", line, curve.points);
    }
  }

  // Names the logged point nearest to the pointer. Bokeh's own hover tool answers only right on a line.
  function addReadout(plot, chart, xAxis, output) {
    const ring = add(plot, "Scatter", { x, y, size: 11, fill_color: null, line_color: styled("text") }, []);
    const scaled = chart.is_log ? Math.log : Number;
    const show = (points, text) => {
      ring.data_source.data = columns(points);
      output.textContent = text;
    };
    plot.on_event("mouseleave", () => show([], ""));
    plot.on_event("mousemove", (pointer) => {
      const across = plot.inner_width / (plot.x_range.end - plot.x_range.start);
      const up = plot.inner_height / (scaled(plot.y_range.end) - scaled(plot.y_range.start));
      let nearest = { distance: Infinity };
      for (const { label, points } of chart.curves) {
        for (const [step, value] of points) {
          const distance = Math.hypot((step - pointer.x) * across, (scaled(value) - scaled(pointer.y)) * up);
          if (distance < nearest.distance) nearest = { distance, label, step, value };
        }
      }
      if (nearest.distance === Infinity) return;
      const { label, step, value } = nearest;
      const figure = chart.kind === "share" ? percent(value) : Number(value.toPrecision(4));
      show([[step, value]], `${label}: ${figure} ${xAxis.place(step)}`);
    });
  }

  function addAxis(plot, side, ticker, formatter, kind = "LinearAxis") {
    const axis = make(kind, {
      ticker,
      formatter,
      axis_line_color: null,
      major_tick_line_color: null,
      minor_tick_line_color: null,
      major_label_text_color: styled("muted"),
      major_label_text_font: styled("font"),
      major_label_text_font_size: "12px",
    });
    plot.add_layout(axis, side);
    return axis;
  }

  function plotOf(chart, xAxis, xRange, output) {
    const plot = make("Plot", {
      x_range: xRange,
      y_range: make("DataRange1d", { range_padding: 0.12 }),
      y_scale: make(chart.is_log ? "LogScale" : "LinearScale"),
      sizing_mode: "stretch_both",
      toolbar_location: null,
      background_fill_color: null,
      border_fill_color: null,
      outline_line_color: null,
      min_border_right: 16,
    });
    const numerals = (format) => make("NumeralTickFormatter", { format });
    const ticker = (more) => make("BasicTicker", { desired_num_ticks: 5, ...more });
    const formatters = {
      share: () => numerals("0[.]0%"),
      schedule: () => make("PrintfTickFormatter", { format: "%.1e" }),
    };
    const formatter = formatters[chart.kind]?.() ?? make("BasicTickFormatter");
    addAxis(plot, "below", ticker(xAxis.ticks), numerals(xAxis.format));
    const axis = chart.is_log
      ? addAxis(plot, "left", make("LogTicker"), make("PrintfTickFormatter", { format: "%.3g" }), "LogAxis")
      : addAxis(plot, "left", ticker(), formatter);
    plot.add_layout(make("Grid", { dimension: 1, axis, grid_line_color: styled("line") }));

    // The first curve is drawn last, since in a sweep it is the best. Held-out scores go on top of all.
    const curves = chart.curves.toReversed().sort((one, other) => one.is_held_out - other.is_held_out);
    curves.forEach((curve) => addCurve(plot, curve));
    addReadout(plot, chart, xAxis, output);
    // On a touch screen, dragging must go on scrolling the page.
    if (!matchMedia("(pointer: coarse)").matches) plot.add_tools(make("BoxZoomTool", { dimensions: "width" }));
    return plot;
  }

  // The range of steps for some charts, which they share so that they are zoomed together.
  function stepsOf(sharing) {
    const curves = sharing.flatMap((chart) => chart.curves);
    const ends = curves.flatMap((curve) => [curve.points.at(-1)?.[0], curve.gaps.at(-1)]);
    const last = Math.max(1, ...ends.filter(Number.isFinite));
    const whole = { start: -0.015 * last, end: 1.015 * last };
    return { whole, range: make("Range1d", whole) };
  }

  const charts = JSON.parse(document.getElementById("chart-data").textContent);
  const stepBoxes = [...document.querySelectorAll(".chart:not([data-chart])")];
  const coverageBoxes = [...document.querySelectorAll(".chart[data-chart]")];
  const page = new Document();

  function draw(chart, xAxis, { whole, range }, box) {
    page.add_root(plotOf(chart, xAxis, range, box.previousElementSibling));
    box.addEventListener("dblclick", () => range.setv(whole));
  }

  const axes = {};
  charts.forEach((chart, index) => {
    axes[chart.steps_axis] ??= stepsOf(charts.filter((other) => other.steps_axis === chart.steps_axis));
    draw(chart, STEPS, axes[chart.steps_axis], stepBoxes[index]);
  });
  for (const box of coverageBoxes) {
    const whole = { start: -0.015, end: 1.015 };
    draw(JSON.parse(box.dataset.chart), COVERAGE, { whole, range: make("Range1d", whole) }, box);
  }
  embed.add_document_standalone(page, document.body, [...stepBoxes, ...coverageBoxes]);
})();
