// Functions that any formula may call.

// Some drivers' tanh overflows to NaN, and f32 cannot tell tanh(10) from 1.
fn safe_tanh(x: f32) -> f32 { return tanh(select(x, 10 * sign(x), abs(x) > 10)); }

fn sigmoid(x: f32) -> f32 { return select(1 / (1 + exp(-x)), 0.0, x < -80); }

// `max` would turn a NaN into 0 and hide a diverged run.
fn positive_part(x: f32) -> f32 { return select(x, 0.0, x < 0); }

// (1 + tanh(u)) / 2 is sigmoid(2 u), which is quicker and cannot overflow.
fn gelu_gate(x: f32) -> f32 { return sigmoid(1.5957691216 * x * (1 + 0.044715 * x * x)); }

fn gelu_slope(x: f32) -> f32 {
  let gate = gelu_gate(x);
  return gate + x * gate * (1 - gate) * 1.5957691216 * (1 + 0.134145 * x * x);
}

// WGSL's pow is undefined unless the base is positive.
fn signed_pow(base: f32, exponent: f32) -> f32 {
  let magnitude = exp2(exponent * log2(select(base, abs(base), fract(exponent) == 0)));
  let odd = fract(exponent / 2) == 0.5;
  return select(select(magnitude, -magnitude, odd & (base < 0)), 1.0, exponent == 0);
}
