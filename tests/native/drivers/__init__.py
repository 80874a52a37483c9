"""What `scripts/check-native` builds and runs: tiny bundles, and C++ programs that play them."""
