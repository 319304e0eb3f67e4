// What a score loses for each position between query and key. alibi_slopes is the NumPy twin.
fn alibi_slope(head: u32) -> f32 {
  let whole = 1u << firstLeadingBit(p.heads);
  let h = head % p.heads;
  return exp2(-8 / f32(whole) * select(f32(h) + 1, f32(h - whole) + 0.5, h >= whole));
}
