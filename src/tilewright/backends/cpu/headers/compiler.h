// Settings that only one compiler takes, so they cannot be flags. This comes before every function.
#if !defined(__clang__) && __GNUC__ >= 12  // from 12 on, the pragma adds to the flags and replaces none
// Where a loop's vector stores overlap from one trip to the next, this pass drops some that are still needed.
#pragma GCC optimize("no-predictive-commoning")
#endif
