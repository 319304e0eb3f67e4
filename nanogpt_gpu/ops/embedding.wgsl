{% include "ops/ids.wgsl" %}

fn compute(group: u32, thread: u32) {
  let i = group * THREADS + thread;
  if (i >= p.quads) { return; }
  let id = element_ids(stored_index(i / p.row_quads, p.id_width));
  var value = vec4f();
  if (check_id(id, p.entries)) { value = load_table(u32(id) * p.row_quads + i % p.row_quads); }
  store_y(i, value);
}
