// A thread moves blocks of 4 by 4 between a weight and its layer of the stack, so that it reads and
// writes whole quads even where the weight is tall and lies transposed there.
struct Block {
  in_stack: vec4u,  // the quad of each of its rows
  in_weight: vec4u,
  exists: vec4<bool>,  // whether the weight has that row
  tall: bool,
}

fn block_of(group: u32, thread: u32, turn: u32) -> Block {
  let layer = group / p.groups_each;
  let place = vec4u(load_table(2 * layer));  // the first chunk, the chunks, the rows and the columns
  let index = (group % p.groups_each * {{ turns }} + turn) * THREADS + thread;
  // Pairs of threads stand one above the other, so that they fill 32 bytes in either direction.
  let at = vec2u(index / (p.long / 2) * 2 + index % 2, index % (p.long / 2) / 2);
  let tall = place.z > place.w;
  let own = select(at, at.yx, tall);
  let row_quads = padded(place.w) / 4;
  return Block(
    (layer * p.short + 4 * at.x + QUAD) * (p.long / 4) + at.y,
    place.x * THREADS + (4 * own.x + QUAD) * row_quads + own.y,
    within(own.x, place.z) & vec4(own.y < row_quads),
    tall,
  );
}

fn in_stack(group: u32, thread: u32, turn: u32) -> bool {
  return (group % p.groups_each * {{ turns }} + turn) * THREADS + thread < p.short * p.long / 16;
}
