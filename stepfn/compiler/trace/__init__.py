"""From a body to ATen operations, with the rewrites that keep it right."""
