name: boundary_markers
kind: boundary_markers
marked: words
case_codes: false
max_digits: null
algorithm: bpe
overshoot: 1.15
