name: gpt2_marks
pattern: gpt2_marks
