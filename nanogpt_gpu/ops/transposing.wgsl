// A transpose that moves the last axis. Each thread turns a block of 4 by 4 in its registers.
// Neighbouring threads form a tile of blocks, so that reads and writes both come in runs.
{% from "ops/strides.wgsl" import coordinates, offset %}
alias Quad = vec4<{{ "i32" if y.format == "i32" else "f32" }}>;

fn compute(group: u32, thread: u32) {
  let x_quads = padded(p.x_width) / 4;
  let y_quads = padded(p.y_width) / 4;
  let tile = (group * THREADS + thread) / ({{ across }} * {{ down }});
  let x_tiles = (x_quads + {{ across - 1 }}) / {{ across }};
  let y_tiles = (y_quads + {{ down - 1 }}) / {{ down }};
  let x_quad = tile % x_tiles * {{ across }} + thread / {{ down }} % {{ across }};
  let y_quad = tile / x_tiles % y_tiles * {{ down }} + thread % {{ down }};
  if (tile >= p.tiles || x_quad >= x_quads || y_quad >= y_quads) { return; }
  {{ coordinates("tile / x_tiles / y_tiles", axes) }}
  let source = ({{ offset("x", axes) }}) / 4 + x_quad;
  let to = ({{ offset("y", axes) }}) / 4 + y_quad;

  let rows = min(4 * y_quad + QUAD, vec4u(p.y_width - 1));
{% for c in "xyzw" %}
  let row_{{ c }} = load_x(source + rows.{{ c }} * (p.x_step / 4));
{% endfor %}
{% for c in "xyzw" %}
  if (4 * x_quad + {{ loop.index0 }} < p.x_width) {
    let column = Quad(row_x.{{ c }}, row_y.{{ c }}, row_z.{{ c }}, row_w.{{ c }});
    store_y(to + (4 * x_quad + {{ loop.index0 }}) * (p.y_step / 4), select(Quad(), column, within(y_quad, p.y_width)));
  }
{% endfor %}
}
