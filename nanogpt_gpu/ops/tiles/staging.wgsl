{# A tile comes in two steps, `fetch` into registers and `stage` into workgroup memory, so that the
   next tile's loads are in flight while this one is multiplied. #}

{% macro registers(name, tile, packed) %}
{% for i in range(0, tile.rows * tile.octets, threads) %}
  var {{ name }}_{{ loop.index0 }}: {{ "vec4u" if packed else "Octet" }};
{% endfor %}
{% endmacro %}

{# Runs the body for each of this thread's octets of the tile, with their `row` and `octet`, and `at`. #}
{% macro each_octet(tile) %}
{% for first in range(0, tile.rows * tile.octets, threads) %}
  {{ "if (thread < %d) " % (tile.rows * tile.octets - first) if first + threads > tile.rows * tile.octets }}{
{% if threads % tile.octets == 0 %}
    let row = thread / {{ tile.octets }} + {{ first // tile.octets }};
    let octet = thread % {{ tile.octets }};
    let at = {{ tile.at("thread / %d" % tile.octets, "octet") }} + {{ tile.offset(first // tile.octets, 0) }};
{% else %}
    let row = (thread + {{ first }}) / {{ tile.octets }};
    let octet = (thread + {{ first }}) % {{ tile.octets }};
    let at = {{ tile.at("row", "octet") }};
{% endif %}
    {{ caller(loop.index0) }}
  }
{% endfor %}
{% endmacro %}

{# `source` is an expression of `row` and `octet` that gives the stored bits, or zeros past an edge. #}
{% macro fetch(name, tile, source) %}
{% call(i) each_octet(tile) %}{{ name }}_{{ i }} = {{ source }};{% endcall %}
{% endmacro %}

{% macro stage(name, tile, packed, shift="0") %}
{% call(i) each_octet(tile) %}
{% if packed and tile.packed %}
    tiles[at + {{ shift }}] = {{ name }}_{{ i }};
{% else %}
    let value = {{ "unpack_octet" if packed }}({{ name }}_{{ i }});
    {{ tile.store("at + " ~ shift, "value") }}
{% endif %}
{% endcall %}
{% endmacro %}
