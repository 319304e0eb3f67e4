// Each thread owns one quad of y, so a window that starts inside a packed word needs no care.
{% from "ops/strides.wgsl" import coordinates, offset %}
alias Quad = vec4<{{ "i32" if y.format == "i32" else "f32" }}>;

fn compute(group: u32, thread: u32) {
  let i = group * THREADS + thread;
  if (i >= p.quads) { return; }
  {{ coordinates("i / p.row_quads", axes) }}
  let quad = p.first / 4 + i % p.row_quads;
  let to = (p.y_start + {{ offset("y", axes) }}) / 4 + quad;

  let distance = 4 * quad + QUAD - p.first;  // wraps to a huge number before the window
  let step = {{ "p.step" if stepped else "1u" }};  // dividing costs more than the copy
  let column = distance / step;
  let inside = (column * step == distance) & (column < vec4u(p.count)) & (4 * quad + QUAD >= vec4u(p.first));
  var at = p.x_start + {{ offset("x", axes) }} + column * p.x_step;
{% if reflow %}
  at = at / p.x_width * padded(p.x_width) + at % p.x_width;
{% endif %}
  at = select(vec4u(), at, inside);
{% if aligned %}
  let value = load_x(at.x / 4);
{% else %}
  let value = Quad(element_x(at.x), element_x(at.y), element_x(at.z), element_x(at.w));
{% endif %}
  var outside = Quad();
{% if partial %}
  if (!all(inside)) { outside = select(Quad(), load_y(to), within(quad, p.width)); }
{% endif %}
  store_y(to, select(outside, value, inside));
}
