// Tests of the C interface, as a C99 program uses it. `.ci/capi` builds and runs them.
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "check.h"

void check_failed(const char* file, int line, const char* condition) {
  fprintf(stderr, "%s:%d: failed: %s\nlast error: %s\n", file, line, condition,
          seqfeed_error_message());
  abort();
}

void run(const char* name, void (*test)(void), unsigned seconds) {
  // A test that hangs is ended by the signal.
  alarm(seconds);
  test();
  printf("ok %s\n", name);
  fflush(stdout);
}

int main(void) {
  argument_tests();
  writing_tests();
  reading_tests();
  callback_tests();
  lifetime_tests();
  feed_tests();
  feed_error_tests();
  version_tests();
  monitoring_tests();
  conformance_tests();
  return 0;
}
