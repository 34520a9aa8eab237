// A program that does not call the C library would write through borrowed links. So the whole mirror
// is copied before such a program starts. It is refused where that is too much, or would not help.

#include "preload.h"

#include <elf.h>

#define MOST_BYTES (256LL << 20)
#define MOST_ENTRIES 10000
#define MOST_DEPTH 40

// Python and well-known libraries start these by themselves, and none changes a file that was there.
static const char *const HARMLESS[] = {"ldconfig", "ldconfig.real", "uv", "wandb-core", "gpu_stats"};

static bool is_go_note(int file, const Elf64_Phdr *segment) {
    char note[sizeof(Elf64_Nhdr) + 3];
    return pread(file, note, sizeof note, segment->p_offset) == sizeof note &&
           memcmp(note + sizeof(Elf64_Nhdr), "Go", 3) == 0;
}

// Go calls the kernel itself, however a program is linked.
static bool is_unwatched_binary(int file, const Elf64_Ehdr *header) {
    if (header->e_ident[EI_CLASS] != ELFCLASS64) return true;
    bool has_loader = false;
    Elf64_Phdr segment;
    for (int at = 0; at < header->e_phnum; at++) {
        off_t offset = header->e_phoff + at * header->e_phentsize;
        if (pread(file, &segment, sizeof segment, offset) != sizeof segment) return true;
        if (segment.p_type == PT_NOTE && is_go_note(file, &segment)) return true;
        has_loader |= segment.p_type == PT_INTERP;
    }
    return !has_loader;
}

static bool is_unwatched(const char *path, bool may_be_script) {
    union {
        Elf64_Ehdr header;
        char text[256];
    } start = {.text = {0}};
    int file = raw_open(AT_FDCWD, path, O_RDONLY | O_NONBLOCK, 0);
    // A program may be allowed to run and not to be read.
    if (file < 0) return errno == EACCES && !syscall(SYS_faccessat, AT_FDCWD, path, X_OK);
    bool is_binary = pread(file, start.text, sizeof start - 1, 0) > 0 && starts_with(start.text, ELFMAG);
    bool found = is_binary && is_unwatched_binary(file, &start.header);
    syscall(SYS_close, file);
    if (!may_be_script || !starts_with(start.text, "#!")) return found;
    char *interpreter = start.text + strspn(start.text, "#! \t");
    interpreter[strcspn(interpreter, " \t\n")] = 0;
    return is_unwatched(interpreter, false);
}

// Fills a buffer of PATH_MAX bytes with the file that `execvp` would start.
static bool search(const char *name, char *path) {
    const char *folders = getenv("PATH");
    for (const char *folder = folders ? folders : "/bin:/usr/bin";; folder++) {
        int length = strcspn(folder, ":");
        snprintf(path, PATH_MAX, "%.*s%s%s", length, folder, length ? "/" : "", name);
        if (!syscall(SYS_faccessat, AT_FDCWD, path, X_OK)) return true;
        if (!*(folder += length)) return false;
    }
}

struct cost {
    long long bytes, entries;
    int depth;
    // The walk is in a real folder.
    bool is_outside;
};

// Fails once the cost is too high.
static int add_cost(int folder, const char *name, void *context) {
    struct cost *cost = context;
    struct stat facts;
    bool was_outside = cost->is_outside, is_outside = was_outside || is_borrowed(folder, name);
    if (raw_stat(folder, name, &facts, is_outside ? 0 : AT_SYMLINK_NOFOLLOW)) return 0;
    cost->entries += is_outside;
    cost->bytes += is_outside && S_ISREG(facts.st_mode) ? facts.st_size : 0;
    if (cost->bytes > MOST_BYTES || cost->entries > MOST_ENTRIES || cost->depth > MOST_DEPTH) return -1;
    int inner = S_ISDIR(facts.st_mode) ? raw_open(folder, name, O_RDONLY | O_DIRECTORY, 0) : -1;
    if (inner < 0) return 0;
    cost->is_outside = is_outside, cost->depth++;
    int result = each_entry(inner, add_cost, cost);
    cost->is_outside = was_outside, cost->depth--;
    syscall(SYS_close, inner);
    return result;
}

// Where a program may go, by the paths that it is given.
struct reach {
    // Its working directory.
    int folder;
    bool goes_above;
    // A word whose path the kernel would lead from a shared folder into the real one above.
    const char *way_out;
};

// Returns whether it is such a way out.
static bool follow(const char *path, struct reach *reach) {
    char resolved[PATH_MAX];
    reach->goes_above |= resolve(reach->folder, path, resolved) && is_above(resolved);
    return strstr(path, "..") && reroute(reach->folder, path, resolved) != path;
}

#define PARTING " \t\n\"',:;<=>@[]()|"

// A path may follow an option's letter, or stand between signs that are rare in names.
static void follow_all_in(const char *word, struct reach *reach) {
    for (const char *at = word; *at; at++) {
        bool may_start = at == word || (at == word + 2 && *word == '-') || strchr(PARTING, at[-1]);
        if (may_start || (starts_with(at, "../") && at[-1] != '/')) {
            char path[PATH_MAX];
            snprintf(path, PATH_MAX, "%.*s", (int)strcspn(at, PARTING), at);
            if (follow(at, reach) | follow(path, reach)) reach->way_out = word;
        }
    }
}

// These name the mirror's folders for other ends than writing to them.
static bool is_about_mirror(const char *setting) {
    return starts_with(setting, "UMBEL_") || starts_with(setting, "PYTHONPATH=") ||
           starts_with(setting, "OLDPWD=") || starts_with(setting, "PWD=") ||
           starts_with(setting, "PATH=") || starts_with(setting, "_=");
}

static int find_reach(const char *folder, char *const *words, char *const *variables,
                      struct reach *reach) {
    if ((reach->folder = raw_open(AT_FDCWD, folder, O_PATH, 0)) < 0) return -1;
    int result = 0;
    follow(".", reach);
    // The first word is the program's own name.
    for (size_t at = 1; !is_null(words) && words[at - 1] && words[at]; at++) {
        follow_all_in(words[at], reach);
        // It may open one of its descriptors again, to write.
        if (starts_with(words[at], "/dev/fd/") || starts_with(words[at], "/proc/self/fd/")) {
            result |= take_over_descriptor(atoi(strrchr(words[at], '/') + 1));
        }
    }
    for (; !is_null(variables) && *variables; variables++) {
        const char *value = strchr(*variables, '=');
        if (value && !is_about_mirror(*variables)) follow_all_in(value + 1, reach);
    }
    syscall(SYS_close, reach->folder);
    return result;
}

static bool leads_to(const char *place, const char *folder, char *const *words) {
    char here[PATH_MAX];
    for (; !is_null(words) && *words; words++) {
        if (strstr(*words, place)) return true;
    }
    return resolve(AT_FDCWD, folder, here) && is_within(here, place);
}

#define REFUSING "umbel: refusing to start %s, which is statically linked or written in Go"
#define TOO_LARGE                                                                                  \
    REFUSING " and would write to your real files. The run's mirror is too large to copy for it; " \
             "list the large folders under `shared`\n"
#define WAY_OUT                                                                                    \
    " %s would lead it from a shared folder to your real files; give that path without `..`\n"

// The program is to work in `folder`. If this fails, it must not be started.
int prepare_program(const char *name, bool is_searched, const char *folder, char *const *words,
                    char *const *variables) {
    const char *rest = places();
    if (!rest || !*rest || is_null(name)) return 0;
    const char *slash = strrchr(name, '/');
    for (size_t at = 0; at < sizeof HARMLESS / sizeof *HARMLESS; at++) {
        if (strcmp(slash ? slash + 1 : name, HARMLESS[at]) == 0) return 0;
    }
    struct place place;
    if (is_searched && !slash && !search(name, place.real)) return 0;
    if (!is_unwatched(is_searched && !slash ? place.real : name, true)) return 0;
    struct reach reach = {0};
    if (find_reach(folder, words, variables, &reach)) return -1;
    if (reach.way_out) return refuse(REFUSING ".", name), refuse(WAY_OUT, reach.way_out);
    while (next_place(&rest, &place)) {
        // What lies above the working directory is nearly always too much to copy.
        bool is_reached = place.kind == TREE || (place.kind == ABOVE && reach.goes_above) ||
                          (place.kind == CODE && leads_to(place.mirrored, folder, words));
        if (!is_reached) continue;
        if (add_cost(AT_FDCWD, place.mirrored, &(struct cost){0})) return refuse(TOO_LARGE, name);
        if (take_over_tree(place.mirrored)) return -1;
    }
    return 0;
}
