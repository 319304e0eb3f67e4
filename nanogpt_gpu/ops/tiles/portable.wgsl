{# The inner loop in core WGSL. A thread sums `height` neighbouring rows by a few octets, in registers. #}
{% import "ops/tiles/staging.wgsl" as staging with context %}

{% macro prepare(tiles, slots) %}
{% for tile in tiles | unique %}
{{ tile.declaration }}
{% endfor %}

// c + b * a, written out so that it is four fused multiply-adds and nothing more.
fn multiply_add(c: vec4f, b: mat4x4f, a: vec4f) -> vec4f {
  return fma(b[3], a.wwww, fma(b[2], a.zzzz, fma(b[1], a.yyyy, fma(b[0], a.xxxx, c))));
}
{% endmacro %}

{% macro declare(name, sums) %}
{# Threads stand eight abreast, so that those which run together share both operands. #}
{% set band = 8 if sums.across % 8 == 0 else sums.across %}
{% set worker = "(thread %% %d)" % (sums.down * sums.across) %}
  let {{ name }}_row = {{ worker }} / {{ band }} % {{ sums.down }} * {{ sums.height }};
  let {{ name }}_octet = {{ worker }} / {{ band * sums.down }} * {{ band }} + {{ worker }} % {{ band }};
{% for i in range(sums.height) %}
  {% for j in range(sums.width // 4) %}var {{ name }}_{{ i }}_{{ j }} = vec4f(); {% endfor %}

{% endfor %}
{% endmacro %}

{# A thread's share of the left operand is too large for its registers, so it stays in its tile. #}
{% macro hold(name, sums, a, first_column) %}{% endmacro %}

{# name += a @ b, over `depth`. #}
{% macro multiply(name, sums, a, b, depth, transpose_a=False, transpose_b=False, held=False) %}
{% set row, octet = name ~ "_row", name ~ "_octet" %}
{# Unrolled code takes long to compile, so a product over a large head loops over stretches of it. #}
{% set stretch = depth if depth <= 64 else 32 if depth % 32 == 0 else 8 %}
{% set start = "start" if stretch < depth else "0" %}
  {{ "for (var start = 0u; start < %d; start += %d) " % (depth // 8, stretch // 8) if stretch < depth }}{
{% for k in range(0, stretch, 4) %}
    {
{% for i in range(sums.height) %}
{% if not transpose_a %}
      let a{{ i }} = {{ a.quad(row, start, i, k) }};
{% else %}
{% if i % 4 == 0 %}
{% set column = "%s / 8 + %s / 4 %% 2 * %d" % (row, row, a.octets) %}
      let rows{{ i }} = transpose(mat4x4f({% for d in range(4) %}{{ a.quad("0u", column, k + d, i) }}, {% endfor %}));
{% endif %}
{% if sums.height == 2 %}
      let a{{ i }} = select(rows0[{{ i }}], rows0[{{ i + 2 }}], {{ row }} % 4 == 2);
{% else %}
      let a{{ i }} = rows{{ i - i % 4 }}[{{ i % 4 }}];
{% endif %}
{% endif %}
{% endfor %}
{% for j in range(sums.width // 4) %}
{% set column = j // 2 * 8 * sums.across + j % 2 * 4 %}
{% if transpose_b %}
      let b{{ j }} = transpose(mat4x4f({% for d in range(4) %}{{ b.quad("8 * " ~ octet, start, column + d, k) }}, {% endfor %}));
{% else %}
      let b{{ j }} = mat4x4f({% for d in range(4) %}{{ b.quad("0u", octet, k + d, column) }}, {% endfor %});
{% endif %}
{% for i in range(sums.height) %}
      {{ name }}_{{ i }}_{{ j }} = multiply_add({{ name }}_{{ i }}_{{ j }}, b{{ j }}, a{{ i }});
{% endfor %}
{% endfor %}
    }
{% endfor %}
  }
{% endmacro %}

{% macro each_own(name, sums) %}
{% for i in range(sums.height) %}
{% for j in range(sums.width // 8) %}
    { let row = {{ name }}_row + {{ i }}; let octet = {{ name }}_octet + {{ j * sums.across }}; {{ caller(i * sums.width // 8 + j, i, j) }} }
{% endfor %}
{% endfor %}
{% endmacro %}

{# Runs the body for each octet of the sums, as `value` at `row` and `octet`, with what `early` loads there. #}
{% macro drain(name, sums, scratch, early=None) %}
{% set body = caller() %}
  if (thread < {{ sums.down * sums.across }}) {
{% if early %}
{% call(load) staging.fetch_early("early", sums.height * sums.width // 8) %}
{% call(n, i, j) each_own(name, sums) %}{{ load(n, early) }}{% endcall %}
{% endcall %}
{% endif %}
{% call(n, i, j) each_own(name, sums) %}
      let value = Octet({{ name }}_{{ i }}_{{ 2 * j }}, {{ name }}_{{ i }}_{{ 2 * j + 1 }});
      {{ "let early = early_%d;" % n if early }}
      {{ body }}
{% endcall %}
  }
{% endmacro %}

{% macro spill(name, sums, tile) %}
{% call drain(name, sums, None) %}{{ tile.store("value", "row", "octet") }}{% endcall %}
{% endmacro %}

{% macro scale_rows(name, sums, scratch, factors) %}
{% for i in range(sums.height) %}
  {% for j in range(sums.width // 4) %}{{ name }}_{{ i }}_{{ j }} *= {{ factors }}[{{ name }}_row + {{ i }}]; {% endfor %}

{% endfor %}
{% endmacro %}
