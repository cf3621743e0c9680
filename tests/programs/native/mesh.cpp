// A C++ program without MPI that fails on request: mesh FAULT. Tests find lines by their comments.
#include <csetjmp>
#include <csignal>
#include <cstdio>
#include <stdexcept>
#include <string>
#include <thread>
#include <vector>

namespace mesh {
static sigjmp_buf recovery;
static volatile int *volatile nowhere;
static void (*volatile callback)();

inline void store(volatile int *cell) {
    *cell = 1; // inlined
}

__attribute__((noinline)) int cell(const std::vector<int> &cells, int index) {
    return cells.at(index); // throw
}

__attribute__((noinline)) int refine(int depth) {
    volatile char scratch[512] = {};
    return depth < 0 ? 0 : refine(depth + 1) + scratch[depth % 512];
}
} // namespace mesh

int main(int argc, char **argv) {
    std::string fault = argv[1];
    if (fault == "throw") return mesh::cell({1, 2}, argc + 5);
    if (fault == "inlined") mesh::store(mesh::nowhere); // inliner
    if (fault == "thread") std::thread([] { mesh::store(mesh::nowhere); }).join();
    if (fault == "callback") mesh::callback(); // callback
    if (fault == "message") throw std::runtime_error("bad input:\n  line 3: unknown key");
    if (fault == "overflow") return mesh::refine(0);
    if (fault == "recover") { // As a garbage collector or a JVM does.
        std::signal(SIGSEGV, [](int) { siglongjmp(mesh::recovery, 1); });
        if (!sigsetjmp(mesh::recovery, 1)) mesh::store(mesh::nowhere);
    }
    std::puts("done");
}
