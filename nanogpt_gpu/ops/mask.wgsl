{% include "ops/random.wgsl" %}

// A piece of a batch starts seed.z sequences into the whole batch's mask. Moving the key moves every index.
fn mask_key() -> u32 { return random_key() + u32(seed.z) * p.sequence_hashes * GOLDEN; }

// One hash gives 16 bits to each element of a pair.
fn keeps_quad(key: u32, quad: u32) -> vec4<bool> {
  let low = random_bits(key, 2 * quad);
  let high = random_bits(key, 2 * quad + 1);
  return vec4u(low << 16, low, high << 16, high) >= vec4u(p.threshold << 16);
}

fn drop_octet(v: Octet, key: u32, octet: u32) -> Octet {
  return Octet(
    select(vec4f(), v[0] * p.keep_scale, keeps_quad(key, 2 * octet)),
    select(vec4f(), v[1] * p.keep_scale, keeps_quad(key, 2 * octet + 1)),
  );
}

// The same mask, for one element: the one `column` places after the start of `quad`.
fn keeps_one(key: u32, quad: u32, column: u32) -> bool {
  return (random_bits(key, 2 * quad + column / 2) << (16 - column % 2 * 16)) >= (p.threshold << 16);
}
