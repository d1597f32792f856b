"""Compiles a model: has a helper process plan it, tries the plans, and has workers prepare the winner's steps.

The path of a compile:

1. `Compiler` takes hold of the model's files, as a `Source`, and hands an `Order` to the `Builder`.
2. `Reading` hashes the files and looks in the cache. On a miss, a helper parses and checks the model, and moves its
   weights into an anonymous file, the *model file*. Meanwhile `HeadStart` may have a worker load the caller's own file.
3. `set_up` settles which devices are allowed, and on what terms.
4. `Chooser` has the helper's `Planner` ask the drivers and cut the model. It may hold a `Contest` between several
   plans, and has an `Examiner` check any plan that gives work to a guest engine. `PaddingClaim` tests `pad`.
5. `DeviceResources` gives the steps their workers and threads, and `Preparation` has the workers load them.
6. If a device fails at any point, `Retries` says what to try next.

A whole model skips the planning: `take_snapshot` copies its files, a worker loads them, and the inputs and outputs that
its driver reports make a plan of one step.

Fallbacks, replicas and background checks are later compiles of the same source. So the caller's file may be deleted or
replaced while the model is open, but not written over.
"""
