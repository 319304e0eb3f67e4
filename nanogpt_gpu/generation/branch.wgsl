// A row that is its own parent is left alone, and only such rows are read, so the copy can be in place.
fn compute(group: u32, thread: u32) {
  let i = group * THREADS + thread;
  let row = i / p.row_octets;
  if (row >= p.rows || i % p.head_octets >= u32(past.x) * p.position_octets) { return; }
  let parent = u32(parents[row]);
  if (parent == row) { return; }
  let source = parent * p.row_octets + i % p.row_octets;
  store_keys(i, load_keys(source));
  store_values(i, load_values(source));
}
