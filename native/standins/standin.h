/* What all stand-ins share. They imitate the vendors' libraries closely enough to be detected, and compute nothing.
 *
 * STANDIN_ABORT, STANDIN_HANG  The name of a function that aborts, or never returns.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT __attribute__((visibility("default")))
#endif

#define MOST_CARDS 16

struct card {
    char name[200], architecture[64];
    int mebibytes, integrated;
};

static inline const char *setting(const char *name, const char *otherwise) {
    const char *value = getenv(name);
    return value ? value : otherwise;
}

/* Whether the comma-separated `list` holds `word`. */
static inline int listed(const char *list, const char *word) {
    for (const char *at = list; (at = strstr(at, word)); at++)
        if ((at == list || at[-1] == ',') && strchr(",", at[strlen(word)])) return 1;
    return 0;
}

/* As a Rust panic ends: SIGABRT, or on Windows a fast fail with status 0xC0000409. */
static inline _Noreturn void panic(void) {
    fflush(stderr);
#ifdef _WIN32
    __asm__ volatile("int $0x29" : : "c"(7));
#endif
    abort();
}

static inline void enter(const char *function) {
    if (listed(setting("STANDIN_ABORT", ""), function)) {
        fprintf(stderr, "stand-in: aborting in %s\n", function);
        panic();
    }
    while (listed(setting("STANDIN_HANG", ""), function)) sleep(1);
}

/* Reads "name|architecture|MiB|integrated;...", keeps the cards whose indexes are in `visible`, and counts them. */
static inline int read_cards(const char *text, const char *visible, struct card *cards) {
    struct card all[MOST_CARDS], *card = all;
    int total = 0, count = 0, used, index;
    while (total < MOST_CARDS && sscanf(text, "%199[^|]|%63[^|]|%d|%d%n", card->name, card->architecture,
                                        &card->mebibytes, &card->integrated, &used) == 4) {
        text += used + (text[used] == ';');
        card = all + ++total;
    }
    if (!visible) {
        memcpy(cards, all, total * sizeof *all);
        return total;
    }
    while (count < total && sscanf(visible, "%d%n", &index, &used) == 1 && index >= 0 && index < total) {
        cards[count++] = all[index];
        visible += used + (visible[used] == ',');
    }
    return count;
}
