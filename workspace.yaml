# The demo project. `lakehouse demo` fills its tables; see docs/start/demo.md.
load_from:
  - python_module:
      module_name: lakehouse_assets.demo.definitions
      location_name: flights
