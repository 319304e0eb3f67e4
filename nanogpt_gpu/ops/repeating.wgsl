// Along the last axis. Forwards, each element of x serves p.n of y; backwards, each of y sums p.n of x.
alias Quad = vec4<{{ "i32" if y.format == "i32" else "f32" }}>;

fn gather(at: vec4u) -> Quad { return Quad(element_x(at.x), element_x(at.y), element_x(at.z), element_x(at.w)); }

fn compute(group: u32, thread: u32) {
  let i = group * THREADS + thread;
  if (i >= p.quads) { return; }
  let row_quads = padded(p.width) / 4;
  let base = i / row_quads * padded(p.x_width);
  let column = min(4 * (i % row_quads) + QUAD, vec4u(p.width - 1));
{% if backward %}
  var value = Quad();
  for (var copy = 0u; copy < p.n; copy++) { value += gather(base + column * p.n + copy); }
{% else %}
  let value = gather(base + column / p.n);
{% endif %}
  store_y(i, select(Quad(), value, within(i % row_quads, p.width)));
}
