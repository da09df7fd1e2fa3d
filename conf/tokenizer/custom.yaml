name: custom
kind: custom
class_path: null  # module.Class
init_args: null  # keyword arguments, such as {lowercase: true}
