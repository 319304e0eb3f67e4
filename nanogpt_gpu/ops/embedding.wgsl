{% include "ops/ids.wgsl" %}

fn compute(group: u32, thread: u32) {
  let i = group * THREADS + thread;
  if (i >= p.quads) { return; }
  let id = element_ids(stored_index(i / p.row_quads, p.id_width));
  let row = u32(id) - p.first;  // `table` is the shard that holds p.count rows from p.first on
  if (!check_id(id, p.entries)) {
    store_y(i, vec4f());
  } else if (row < p.count) {
    store_y(i, load_table(row * p.row_quads + i % p.row_quads));
  }
}
