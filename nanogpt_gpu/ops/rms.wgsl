// The arithmetic of RMSNorm, for its own kernels and for those that fuse it.

// r = 1 / sqrt(mean(x^2) + eps), from the row's sum of squares.
fn inverse_rms(squares: f32) -> f32 { return inverseSqrt(squares / f32(p.width) + p.eps); }

// dx = r g - x r^3 mean(g x), from normed = x r and the row's sum of g normed.
fn rms_gradient(g: vec4f, normed: vec4f, r: f32, products: f32) -> vec4f {
  return r * (g - normed * (products / f32(p.width)));
}
