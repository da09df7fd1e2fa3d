name: tiny
kept_types: 64
