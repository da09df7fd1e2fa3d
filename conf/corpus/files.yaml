name: files
kind: files
