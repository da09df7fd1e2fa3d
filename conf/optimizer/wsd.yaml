name: wsd
schedule: wsd
average: 1e9  # The weights are scored without averaging.
