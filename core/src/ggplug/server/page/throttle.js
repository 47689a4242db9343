// Spaces out the drawing of a reply. Each drawing takes longer as the reply grows, and the model
// may need the same cores.

const REST_PER_WORK = 4;
const LONGEST_REST_MS = 2000; // A tab that was put to sleep seems to have worked for long.

const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

/** Gives a function that asks for a drawing. The last request is always followed by one. */
export function throttled(draw) {
  let isDue = false;
  let rested = Promise.resolve();
  return async () => {
    if (isDue) return;
    isDue = true;
    await rested;
    await new Promise(requestAnimationFrame);
    isDue = false;
    const start = performance.now();
    // The first pause ends after the frame's layout, which is work too.
    rested = pause(0).then(() =>
      pause(Math.min(REST_PER_WORK * (performance.now() - start), LONGEST_REST_MS)),
    );
    draw();
  };
}
