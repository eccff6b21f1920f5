// Calls the functions of a library for emulated.py, which describes the exchange.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <signal.h>
#include <stdint.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

enum { PAGE = 4096, MOST_PAGES = 1 << 18 };
static char *pages[MOST_PAGES];
static int count;

// The two registers that hold an `Outcome`. A number is in the first.
typedef struct {
    int64_t words[2];
} Result;

static void receive(void *to, size_t size) {
    for (ssize_t got; size; size -= got, to = (char *)to + got)
        if ((got = read(0, to, size)) <= 0) exit(0);
}

static void borrow_page(int signal, siginfo_t *fault, void *context) {
    char *page = (char *)((uintptr_t)fault->si_addr & -(uintptr_t)PAGE);
    int flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED;
    if (!page || count == MOST_PAGES || mmap(page, PAGE, PROT_READ | PROT_WRITE, flags, -1, 0) != page)
        abort();
    write(1, &page, sizeof(page));
    receive(pages[count++] = page, PAGE);
}

int main(int argc, char **argv) {
    void *library = dlopen(argv[1], RTLD_NOW);
    struct sigaction on_fault = {.sa_sigaction = borrow_page, .sa_flags = SA_SIGINFO};
    if (!library || sigaction(SIGSEGV, &on_fault, NULL)) return 1;
    while (1) {
        struct {
            char name[32];
            double real;
            int64_t whole[16];
        } call;
        receive(&call, sizeof(call));
        // Arm passes floating-point arguments apart from the others, so one form fits every call.
        Result (*function)() = dlsym(library, call.name);
        int64_t *n = call.whole;
        Result result = function(call.real, n[0], n[1], n[2], n[3], n[4], n[5], n[6], n[7], n[8],
                                 n[9], n[10], n[11], n[12], n[13], n[14], n[15]);
        int64_t reply[] = {0, result.words[0], result.words[1]};
        write(1, reply, sizeof(reply));
        for (int i = 0; i < count; i++) write(1, pages[i], PAGE), munmap(pages[i], PAGE);
        count = 0;
    }
}
