// NVIDIA's management library, for a host whose cards FAKE_CARDS lists with a letter each: `g` is a
// GPU, `x` one that a device cgroup forbids, and `m` one with MIG instances in places 0 and 2.

#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

enum { SUCCESS = 0, NOT_SUPPORTED = 3, NO_PERMISSION = 4, NOT_FOUND = 6 };
// A handle is 1 more than a card's index. That of an instance has 1 more than its place above that.
enum { CARD_BITS = 8 };

static char kind(uintptr_t card) { return getenv("FAKE_CARDS")[card - 1]; }

int nvmlInit_v2(void) { return SUCCESS; }

int nvmlShutdown(void) { return SUCCESS; }

int nvmlDeviceGetCount_v2(unsigned *count) {
    *count = strlen(getenv("FAKE_CARDS"));
    return SUCCESS;
}

int nvmlDeviceGetHandleByIndex_v2(unsigned index, uintptr_t *card) {
    *card = index + 1;
    return kind(*card) == 'x' ? NO_PERMISSION : SUCCESS;
}

int nvmlDeviceGetUUID(uintptr_t handle, char *text, unsigned length) {
    snprintf(text, length, "%s-%lx", handle >> CARD_BITS ? "MIG" : "GPU", (unsigned long)handle);
    return SUCCESS;
}

int nvmlDeviceGetMigMode(uintptr_t card, unsigned *current, unsigned *pending) {
    *current = *pending = 1;
    return kind(card) == 'm' ? SUCCESS : NOT_SUPPORTED;
}

int nvmlDeviceGetMaxMigDeviceCount(uintptr_t card, unsigned *count) {
    *count = kind(card) == 'm' ? 7 : 0;
    return SUCCESS;
}

int nvmlDeviceGetMigDeviceHandleByIndex(uintptr_t card, unsigned place, uintptr_t *instance) {
    *instance = (place + 1) << CARD_BITS | card;
    return place == 0 || place == 2 ? SUCCESS : NOT_FOUND;
}
