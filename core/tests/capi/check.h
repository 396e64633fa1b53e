// Assertions, and the registration of tests.
#ifndef CHECK_H
#define CHECK_H

#include <string.h>

#include "seqfeed.h"

// How long a test waits for something that must come.
#define DEADLINE_MS 30000

#define CHECK(condition) ((condition) ? (void)0 : check_failed(__FILE__, __LINE__, #condition))
#define OK(call) CHECK((call) == SEQFEED_OK)
#define FAILS(call, status, text) \
  CHECK((call) == (status) && strstr(seqfeed_error_message(), (text)) != NULL)
#define IS_NULL(call, name) FAILS(call, SEQFEED_ERR_NULL, "`" name "` is null")
#define RUN(test) RUN_FOR(test, 2 * DEADLINE_MS / 1000)
#define RUN_FOR(test, seconds) run(#test, test, seconds)

__attribute__((noreturn)) void check_failed(const char* file, int line, const char* condition);
void run(const char* name, void (*test)(void), unsigned seconds);

void argument_tests(void);
void callback_tests(void);
void conformance_tests(void);
void feed_error_tests(void);
void feed_tests(void);
void lifetime_tests(void);
void monitoring_tests(void);
void reading_tests(void);
void version_tests(void);
void writing_tests(void);

#endif
