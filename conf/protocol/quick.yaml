name: quick
steps: 400
