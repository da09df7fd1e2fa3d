name: small
width: 256
layers: 4
mlp_width: 768
kept_types: 64
