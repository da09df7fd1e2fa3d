name: cosine
schedule: cosine
average: 1e9  # The weights are scored without averaging.
