name: converged
steps: 50000
