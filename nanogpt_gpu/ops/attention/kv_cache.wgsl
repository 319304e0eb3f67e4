fn compute(group: u32, thread: u32) {
  let i = group * THREADS + thread;
  let row = i / p.row_octets;
  let position = u32(past.x) + row % p.time;
  if (i >= p.octets || position >= p.capacity) { return; }
  let to = (row / p.time * p.capacity + position) * p.row_octets + i % p.row_octets;
  store_keys(to, load_k(i));
  store_values(to, load_v(i));
}
